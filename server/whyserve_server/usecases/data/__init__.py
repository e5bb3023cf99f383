"""Label matching, label validation and the hold-out split, shared by all jobs."""
