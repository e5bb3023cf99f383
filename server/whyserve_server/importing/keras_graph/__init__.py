"""Loads a .keras file without running its code, and exports it as ordinary TensorFlow ops."""
