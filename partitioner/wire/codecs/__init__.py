"""The forms in which floating-point tensors can cross: one class each, listed in `table`."""
