"""Rule audits and version comparisons, which combine rules, features and findings."""
