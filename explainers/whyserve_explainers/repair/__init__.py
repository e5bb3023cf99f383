"""Removes a classifier's reliance on shortcuts, and measures the result by group."""
