"""The naming model: a vision-language model whose two towers are stored as SavedModels."""
