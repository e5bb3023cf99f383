"""Loading, analysis, editing and fine-tuning of SavedModel graphs, by op type and by measurement."""
