"""Text explanation methods. Each has one module here and one entry in `table.py`."""
