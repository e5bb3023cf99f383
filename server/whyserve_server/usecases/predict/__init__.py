"""TF-Serving's Predict, and explanations of its predictions."""
