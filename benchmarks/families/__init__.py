"""One module per family, each with a `cases(scale)` that yields its benchmark cases."""
