"""Two-sample comparison of data sets: whether they differ, and in which attributes."""
