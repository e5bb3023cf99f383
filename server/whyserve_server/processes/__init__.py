"""The server's processes, with their start-up and shutdown."""
