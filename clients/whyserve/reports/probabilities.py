"""Formats probabilities for notes and reports."""


def format_probability(probability: float) -> str:
    """Format as a percentage, with more digits near 0 and 1, where changes are small."""
    return f"{probability:.1%}" if 0.001 <= probability <= 0.999 else f"{probability:.3%}"
