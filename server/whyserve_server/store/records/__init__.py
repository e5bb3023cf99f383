"""Recorded predictions and their labels, as Parquet. docs/records.md specifies the format."""
