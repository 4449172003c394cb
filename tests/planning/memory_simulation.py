"""The device's memory, followed moment by moment as docs/cost-model.md defines it."""


def peak_bytes(profile, where, went_up, came_down, results, u_shape):
    """`where` has each node's machine, and 0 is the device."""
    graph = profile.graph
    count = len(graph.nodes)
    forward = list(range(count))
    schedule = forward + forward[::-1] + forward if profile.mode == "training" else forward
    home = {node for node, machine in enumerate(where) if machine == 0}
    peak = 0
    for moment, running in enumerate(schedule):
        use = sum(tensor.size_bytes for tensor in graph.inputs)
        if profile.memory:
            use += recorded_bytes(profile.memory, moment, running, home)
        else:
            use += estimated_bytes(profile, moment, running, home)
        # What crosses is held to the end, after the whole model would have let it go.
        for index in went_up | came_down:
            tensor = graph.tensors[index]
            if tensor.producer is None:
                continue
            has_come_back = index in came_down and index in results and moment >= count - 1
            if moment > last_needed(profile, index) or has_come_back:
                use += tensor.size_bytes
            is_answered = tensor.needs_gradient and (index in went_up or u_shape)
            if is_answered and moment > backward_of(graph, tensor.producer):
                use += tensor.size_bytes
        peak = max(peak, use)
    return peak


def backward_of(graph, node):
    return 2 * len(graph.nodes) - 1 - node


def last_needed(profile, tensor):
    graph = profile.graph
    if profile.memory:
        return profile.memory.released[tensor]
    if any(tensor in state.writes for state in graph.states):
        return float("inf")
    if profile.mode == "training":
        return backward_of(graph, graph.tensors[tensor].producer)
    return max(graph.consumers[tensor], default=float("inf"))


def recorded_bytes(memory, moment, running, home):
    held = (b for b in memory.blocks if b.first <= moment <= b.last and home & set(b.nodes))
    working = memory.working_bytes[moment] if running in home else 0
    return working + sum(block.size_bytes for block in held)


def estimated_bytes(profile, moment, running, home):
    """Parameters, their gradients, every output and its gradient."""
    graph = profile.graph
    training = profile.mode == "training"
    use = 0
    for node in home:
        use += graph.nodes[node].parameter_bytes
        if training and moment >= backward_of(graph, node):
            use += graph.nodes[node].parameter_bytes
    for index, tensor in enumerate(graph.tensors):
        if tensor.producer is None:
            continue
        readers = graph.consumers[index]
        lives = [(tensor.producer, last_needed(profile, index))]
        if training and readers:
            lives.append((backward_of(graph, max(readers)), backward_of(graph, tensor.producer)))
        for made, last in lives:
            is_being_made = moment == made and running in home
            if is_being_made or (made < moment <= last and home & {tensor.producer, *readers}):
                use += tensor.size_bytes
    return use
