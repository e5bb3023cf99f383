"""The interface for TF-Serving's RPCs on any SavedModel, and its in-process implementation."""
