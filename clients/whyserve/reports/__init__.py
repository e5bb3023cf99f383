"""Renders results as sentences and as self-contained HTML reports."""
