"""Trains the papers' networks and exports them for TF-Serving."""
