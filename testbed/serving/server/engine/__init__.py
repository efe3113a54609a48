"""The engine side of the server: the engine cores' processes, and their clients."""
