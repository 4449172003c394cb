"""From one real run of a model to a graph."""
