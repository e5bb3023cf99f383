"""Audit findings for text models."""
