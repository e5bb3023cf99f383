"""Reads records: lookups, labels, deletion, and data sets of traffic."""
