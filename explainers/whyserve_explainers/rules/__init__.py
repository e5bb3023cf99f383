"""Rule extraction from feature values, and rule metrics."""
