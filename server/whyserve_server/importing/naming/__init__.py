"""Converts a SigLIP checkpoint to a naming model. Only `export.py` imports PyTorch."""
