"""Persistent data sets and job results, in a directory or an object store."""
