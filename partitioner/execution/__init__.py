"""Running some of a graph's nodes. Halves, the profiler and the runtime all do it this way."""
