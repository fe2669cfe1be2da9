from shardbench.worker.server import serve

serve()
