"""Commands that need the server package."""
