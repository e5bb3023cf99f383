"""Audit findings about a model and its data: errors, shortcuts, duplicates and label mismatches."""
