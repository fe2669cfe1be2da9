from shardbench.cli import main

main()
