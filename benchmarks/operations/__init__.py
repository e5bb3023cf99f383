"""Load and fault scenarios, each against real server processes on loopback."""
