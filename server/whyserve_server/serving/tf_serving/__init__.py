"""The back end that delegates predictions to TF-Serving."""
