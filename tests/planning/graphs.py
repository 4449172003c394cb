"""Small profiles whose prices can be worked out by hand."""

import math

from partitioner.core.graph import Tensor
from partitioner.core.profile import Profile, Timing


def floats(name, *shape, producer=None, gradient=False):
    return Tensor(name, 4 * math.prod(shape), producer, gradient, shape, "float32")


def slow_and_fast(graph, mode="inference"):
    """A device that takes 1000 s for each node, and so runs only what it must; and a server."""
    timings = (Timing(1e-3),) * len(graph.nodes)
    server = Profile(model="m", mode=mode, source="imported", graph=graph, timings=timings)
    return server.scaled(1e6), server
