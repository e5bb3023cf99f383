"""ExplainGlobal and CompareVersions."""
