"""Channel dependency analysis: which channels must be pruned together, derived from op types."""
