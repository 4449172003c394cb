"""The modules that `split` returns."""
