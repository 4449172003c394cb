"""The device's side of a served split."""
