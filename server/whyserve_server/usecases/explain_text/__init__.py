"""ExplainText and BatchExplainText: predictions with word attributions."""
