"""Artifacts: image features correlated with a class but unrelated to its content. See `search.py`."""
