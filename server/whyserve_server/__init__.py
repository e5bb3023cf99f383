"""The whyserve server."""
