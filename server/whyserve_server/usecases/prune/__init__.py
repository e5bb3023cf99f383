"""PruneModel: a smaller copy of a model, with its accuracy and speed."""
