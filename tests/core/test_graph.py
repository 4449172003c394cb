import networkx as nx

from partitioner.core.graph import Graph, Node, Tensor


def test_a_graph_as_networkx():
    x = Tensor("x", 8)
    left, right = Tensor("chunk[0]", 4, 0), Tensor("chunk[1]", 4, 0)
    nodes = (
        Node("chunk", "chunk", inputs=(0,)),
        Node("mul", "mul", inputs=(1, 2, 1)),
        Node("relu_", "ReLU", inputs=(2,), after=(1,), parameter_bytes=0),
        Node("alone"),
    )
    network = Graph(nodes, (x, left, right)).to_networkx()
    assert isinstance(network, nx.DiGraph)
    assert list(network) == ["chunk", "mul", "relu_", "alone"]
    assert network.nodes["relu_"].items() >= {"kind": "ReLU", "parameter_bytes": 0}.items()
    assert nx.get_edge_attributes(network, "tensors") == {
        ("chunk", "mul"): [left, right],
        ("chunk", "relu_"): [right],
        ("mul", "relu_"): [],
    }
