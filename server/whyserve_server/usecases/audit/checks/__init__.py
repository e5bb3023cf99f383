"""The checks of an audit. `table.CHECKS` lists them."""
