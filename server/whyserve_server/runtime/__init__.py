"""Infrastructure shared by all processes: settings, logs and metrics."""
