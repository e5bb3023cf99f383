"""Natural shortcuts: a setting or a style that correlates with a class, and that the model relies on."""
