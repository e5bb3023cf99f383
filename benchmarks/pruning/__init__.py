"""Pruning benchmark, with magnitude pruning as the baseline."""
