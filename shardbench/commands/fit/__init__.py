"""`shardbench fit`: search for the best setup that fits a GPU."""
