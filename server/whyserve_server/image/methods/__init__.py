"""Heat-map methods. Each has one file here and one row in `table.py`."""
