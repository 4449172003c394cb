"""Finding the best placement. `search` chooses among the others, and checks each result."""
