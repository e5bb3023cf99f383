"""Fine-tuning of edited graphs."""
