"""Long-running jobs. Each runs in a separate process, and identical requests share one."""
