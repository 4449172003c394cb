import json

import pytest

import partitioner as pt


def profiles(data, device, server, mode):
    if isinstance(device, int):
        graph = pt.import_profile(data / f"pipedream/{server}.txt", mode=mode)
        return graph.scaled(device), graph
    return [pt.import_profile(data / f"edge/{name}.csv", mode=mode) for name in (device, server)]


@pytest.mark.parametrize(
    ("device", "server", "mode", "link", "private", "cut", "total_s"),
    [
        (
            "resnet101-pi4",
            "resnet101-server",
            "training",
            (0.1, 0.1, 50),
            (),
            "after layer10",
            95.0254,
        ),
        (
            "resnet101-pi4",
            "resnet101-server",
            "training",
            (5.85, 13.76, 50),
            (),
            "all on the server",
            4.1989,
        ),
        (
            "resnet101-pi4",
            "resnet101-server",
            "training",
            (5.85, 13.76, 50),
            "input",
            "after layer2",
            6.5115,
        ),
        (
            "vgg19-pi4",
            "vgg19-server",
            "training",
            (5.85, 13.76, 50),
            "input",
            "after layer6",
            21.3545,
        ),
        (100, "densenet121", "inference", (20, 50, 30), (), 1, 13.7582),
        (100, "nasnetamobile", "inference", (20, 50, 30), (), 4, 27.3418),
        (20, "resnet50", "training", (50, 100, 30), (), "all on the device", 8.8684),
    ],
)
def test_known_answers(shared_data, device, server, mode, link, private, cut, total_s):
    link = pt.Link(link[0] * 1e6, link[1] * 1e6, link[2] / 1e3)
    plan = pt.plan(*profiles(shared_data, device, server, mode), link, private=private)
    assert plan.total_s == pytest.approx(total_s, abs=5e-5)
    assert cut in (plan.cut, sum(crossing.source == "device" for crossing in plan.crossing))


def test_private_labels_make_a_u_on_a_table(shared_data):
    pair = profiles(shared_data, "resnet101-pi4", "resnet101-server", "training")
    plan = pt.plan(*pair, "4g", private=["input", "labels"])
    assert [stage.machine for stage in plan.stages] == ["device", "server", "device"]
    assert plan.stages[2].nodes[-1] == "layer37" and plan.round_trip_s == 0.1


@pytest.mark.parametrize("name", ["gnmt", "gnmt_large"])
def test_gnmt_is_never_free_to_cut(shared_data, name):
    path = shared_data / f"pipedream/{name}.txt"
    with pytest.raises(pt.PartitionerError, match="--input-size node1=SIZE"):
        pt.import_profile(path)
    profile = pt.import_profile(path, input_size="12kB")
    assert all(plan.up_bytes for plan in pt.plan_all(profile, profile, "4g")[:-1])


def test_items_take_their_size_from_their_parents_list(tmp_path):
    figures = (
        "forward_compute_time=1, backward_compute_time=2, activation_size={}, parameter_size=0"
    )
    nodes = {
        "node3 -- __getitem__(1)": "0.0",
        "node1 -- Input": "9",
        "node2 -- LSTM()": "[5.0; 7.0]",
    }
    lines = [f"{node} -- {figures.format(size)}" for node, size in nodes.items()]
    (tmp_path / "g.txt").write_text("\n".join([*lines, "\tnode1 -- node2", "\tnode2 -- node3"]))
    profile = pt.import_profile(tmp_path / "g.txt")
    assert [t.size_bytes for t in profile.graph.tensors] == [9, 12, 7]
    assert profile.total_s == 0.006


def test_iperf(shared_data, tmp_path):
    forward = shared_data / "links/iperf3.json"
    run = json.loads(forward.read_text())
    link = pt.import_link(forward)
    assert link.uplink_bps == link.downlink_bps == run["end"]["sum_received"]["bits_per_second"]
    assert 0 < link.rtt_s < 1e-4
    run["start"]["test_start"]["reverse"], run["end"]["sum_received"]["bits_per_second"] = 1, 5e6
    (reverse := tmp_path / "r.json").write_text(json.dumps(run))
    assert pt.import_link(reverse, forward, rtt="9ms") == pt.Link(link.uplink_bps, 5e6, "9ms")
    with pytest.raises(pt.PartitionerError, match="measures the uplink"):
        pt.import_link(reverse)


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        ('"accepted_connection": {"port": 1}', "", "server's output"),
        ("", ', "sum_received": {"bits_per_second": 50}', "without --bidir"),
    ],
)
def test_iperf_output_that_would_mislead_is_refused(tmp_path, start, end, cause):
    totals = '"sum_received": {"bits_per_second": 5}'
    (path := tmp_path / "run.json").write_text(
        f'{{"start": {{{start}}}, "end": {{{totals}{end}}}}}'
    )
    with pytest.raises(pt.PartitionerError, match=cause):
        pt.import_link(path)


@pytest.mark.parametrize(
    ("settings", "is_capped"),
    [
        ({"protocol": "UDP", "target_bitrate": 4e6}, True),
        ({"protocol": "UDP"}, True),
        ({"target_bitrate": 1e6, "num_streams": 4}, True),
        ({"target_bitrate": 0, "fqrate": 4.1e6}, True),
        ({"target_bitrate": 4e6, "num_streams": 4}, False),
        ({"protocol": "UDP", "target_bitrate": 1e8}, False),
        ({"protocol": "UDP", "target_bitrate": 0}, False),
    ],
)
def test_a_capped_run_counts_only_if_the_link_fell_short(tmp_path, settings, is_capped):
    end = {"sum": {"bits_per_second": 4e6}, "sum_received": {"bits_per_second": 4e6}}
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"start": {"test_start": settings}, "end": end}))
    if is_capped:
        with pytest.raises(pt.PartitionerError, match="its capacity is unknown"):
            pt.import_link(path)
    else:
        assert pt.import_link(path).uplink_bps == 4e6


def test_no_layer_of_nasnet_is_free_to_send(shared_data):
    profile = pt.import_profile(shared_data / "pipedream/nasnetamobile.txt")
    sizes = {row["node"]: row["output_bytes"] for row in profile.rows()}
    assert sizes["node913"] == sizes["node912"] and min(sizes.values()) > 0
    assert "node913" in profile.notes[-1]


def test_the_shortest_mahimahi_trace_is_a_packet_each_millisecond(tmp_path):
    (path := tmp_path / "12mbps").write_text("1\n")
    assert pt.import_trace(path).rates_bps == (12e6,)


def test_a_mahimahi_trace_keeps_every_packet(shared_data, cli, tmp_path):
    up, down = (shared_data / f"links/ATT-LTE-driving-2016.{way}" for way in ("up", "down"))
    trace = pt.import_trace(up)
    bits = sum(s * rate for s, rate in zip(trace.durations_s, trace.rates_bps, strict=True))
    assert bits == pytest.approx(12_000 * len(up.read_text().split()))
    for side in ("pi4", "server"):
        cli("import", shared_data / f"edge/resnet101-{side}.csv", "-o", tmp_path / side)
    done = cli(
        "plan",
        tmp_path / "pi4",
        tmp_path / "server",
        "--trace",
        up,
        "--downlink-trace",
        down,
        "--json",
    )
    result = json.loads(done.out)
    assert 0 < result["trace"]["replanned"] < result["total_s"] and result["trace"]["switches"]


def test_the_round_trip_is_the_shortest_of_all_runs(tmp_path):
    for reverse, rtt_us in ((0, 9000), (1, 4000)):
        end = {"sum_received": {"bits_per_second": 5}, "streams": [{"sender": {"min_rtt": rtt_us}}]}
        run = {"start": {"test_start": {"reverse": reverse}}, "end": end}
        (tmp_path / f"{reverse}.json").write_text(json.dumps(run), encoding="utf-16")
    assert pt.import_link(tmp_path / "0.json", tmp_path / "1.json").rtt_s == 0.004


def pipedream_graph(tmp_path, descriptions, edges):
    figures = "forward_compute_time=1, backward_compute_time=2, activation_size=8, parameter_size=0"
    lines = [f"node{k} -- {text} -- {figures}" for k, text in enumerate(descriptions, 1)]
    lines += [f"\tnode{source} -- node{target}" for source, target in edges]
    (tmp_path / "g.txt").write_text("\n".join(lines))
    return pt.import_profile(tmp_path / "g.txt")


def test_a_layer_whose_class_starts_with_input_is_a_layer(tmp_path):
    profile = pipedream_graph(tmp_path, ["Input", "InputNorm()", "ReLU()"], [(1, 2), (2, 3)])
    assert [node.kind for node in profile.graph.nodes] == ["InputNorm", "ReLU"]


def test_a_graph_that_lost_an_edge_is_refused(tmp_path):
    with pytest.raises(pt.PartitionerError, match="Line 3 has the node node3, to which no edge"):
        pipedream_graph(tmp_path, ["Input", "Linear()", "ReLU()"], [(1, 2)])
