"""Trains small models on planted artifacts, and audits them through a server."""
