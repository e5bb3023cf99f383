"""The page at `/`. The server renders each result with the reports' macros, and a script inserts it."""
