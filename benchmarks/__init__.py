"""Speed and quality, each measured beside its peer or baseline in the same run."""
