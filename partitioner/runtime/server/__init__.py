"""The server's side of a served split."""
