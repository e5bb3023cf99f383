"""Converts models in other formats to verified SavedModel versions."""
