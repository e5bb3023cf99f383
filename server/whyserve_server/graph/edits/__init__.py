"""Graph edits, and their export as a SavedModel."""
