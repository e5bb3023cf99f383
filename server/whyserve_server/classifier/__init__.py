"""A SavedModel as a classifier: its config, scoring, feature layers and runner."""
