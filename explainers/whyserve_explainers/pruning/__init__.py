"""Structured pruning: merging similar units, or removing the least salient ones."""
