"""The methods paragraph, and the numbers that a paper's own sentences quote."""

import math
import re

from partitioner.core.options import Options
from partitioner.core.profile import Method, Profile
from partitioner.core.units import format_bytes, format_seconds
from partitioner.core.verification import Verification
from partitioner.reporting import escapes
from partitioner.reporting.calibration_methods import calibration_methods
from partitioner.reporting.compression import change_cells
from partitioner.reporting.study import Answer, Study
from partitioner.reporting.table import Kind, format_value
from partitioner.reporting.verifications import verification_lines, verification_link


def methods(studies: list[Study]) -> str:
    """Plain text, from the profiles' own records."""
    recipe = studies[0].recipe
    cost = studies[0].problem.cost
    said = []
    for study in studies:
        inputs = ", ".join(f"{tensor.name} of {tensor.describe()}" for tensor in study.graph.inputs)
        said.append(
            f"{study.case.name} ({study.case.device.mode}) has {len(study.graph.nodes)} nodes and "
            f"takes {inputs}."
        )
    for machine in cost.machines:
        said += _machine(machine, [study.problem.cost.profiles[machine] for study in studies])
    profiles = [profile for study in studies for profile in study.problem.cost.profiles.values()]
    said += _sampling([profile.method for profile in profiles if profile.method])
    settings = (
        f"{m.optimizer} and a loss function named {m.loss}"
        for p in profiles
        if (m := p.method) and m.optimizer and m.loss
    )
    said += [f"Training used {setting}." for setting in dict.fromkeys(settings)]
    links = "; ".join(link.describe() for link in recipe.links)
    if onward := recipe.options.edge_link:
        links += f"; and from the edge to the server, {onward.describe()}"
    packing = "the measured cost of packing tensors, " if any(p.wire for p in profiles) else ""
    said.append(
        "Step times at a cut are predicted, not measured: they add each machine's layer times, "
        f"{packing}each crossing tensor's size over the link's rate, and the round trips, with no "
        f"overlap. Data loading, protocol headers and packet loss are not included. Links: {links}."
    )
    said += _aims(recipe.options)
    said += calibration_methods(studies)
    plans = [answer.best for study in studies for answer in study.answers]
    gap = max(plan.gap or 0 for plan in plans)
    is_stopped = any(plan.status != "optimal" for plan in plans)
    each = "A time limit stopped the search; each" if is_stopped else "Each"
    within = f" to within {gap:.2%}" if gap else ""
    among = ", among all uncompressed cuts and the allowed choices" if recipe.is_calibrated else ""
    said.append(f"{each} cut reported as best is proven optimal under this model{within}{among}.")
    # What leaves the device differs from link to link, and scales were given with the machines.
    caveats = (plan.notes_without("raw_input", "labels", "scale") for plan in plans)
    told = {note for study in studies for note in study.codec_notes}
    said += dict.fromkeys(note for notes in caveats for note in notes if note not in told)
    for result in recipe.verifications:
        said += [
            f"{len(result.cuts)} cuts of {result.model} were also run and measured.",
            *unlike_the_rest(result, studies),
            verification_link(result),
            *verification_lines(result),
        ]
    return " ".join(said)


def unlike_the_rest(result: Verification, studies: list[Study]) -> list[str]:
    """A sentence, unless the report's profiles and options give the plan that was verified."""
    chosen = [(cut.device_nodes, cut.predicted_s) for cut in result.cuts if cut.chosen]
    for plan in filter(None, (study.problem.best_if_any(result.link) for study in studies)):
        planned_s = getattr(plan, result.figure)
        if any(n == plan.device_nodes and math.isclose(s, planned_s) for n, s in chosen):
            return []
    return ["That run had other profiles, scales or options than the other results here."]


def _machine(machine: str, profiles: list[Profile]) -> list[str]:
    origins = []
    for profile in profiles:
        origin = "imported from measurements that were made elsewhere"
        if (host := profile.machine) and profile.method:
            versions = ", ".join(f"{name} {version}" for name, version in host.versions.items())
            setup = f"{host.system}; {versions}"
            if host.device == "cuda":
                flags = (f"{name} {'on' if on else 'off'}" for name, on in host.settings.items())
                setup += f"; {', '.join(flags)}"
            origin = f"measured on {host.describe()} ({setup}) with {profile.method.clock}"
        if profile.scale != 1:
            origin += f", and then scaled by {profile.scale:g} as a what-if"
        origins.append(origin)
    said = [f"The {machine}'s layer times were {origin}." for origin in dict.fromkeys(origins)]
    if records := [(p.method, p.quality) for p in profiles if p.method and p.quality]:
        said.append(
            f"There were {_span([m.samples for m, _ in records])} samples after "
            f"{_span([m.warmup_steps for m, _ in records])} warm-up steps, with an interquartile "
            f"range of at most {max(q.spread for _, q in records):.1%} of the median step."
        )
    return said


def _sampling(methods: list[Method]) -> list[str]:
    if not methods:
        return []
    warm_up = "after a warm-up and " if all(method.warmup_steps for method in methods) else ""
    said = [
        f"A measured layer's time is its median within whole steps, {warm_up}without the first "
        "run, scaled so that the layers add up to the median step."
    ]
    corrected = sum(method.halves_timed > 0 for method in methods)
    if corrected:
        where = "" if corrected == len(methods) else f" in {corrected} of {len(methods)} profiles"
        said.append(f"For a head or a tail, it is corrected{where} by timing a few halves alone.")
    return said


def _span(counts: list[int]) -> str:
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def _aims(options: Options) -> list[str]:
    shared = "the edge, its link onward and the server" if options.edge_link else "the server"
    aim = {
        "latency": "the latency of one step",
        "energy": "the device's energy for one step",
        "throughput": f"the slowest part of a pipeline in which {options.clients} client(s) "
        f"share {shared}",
    }[options.objective]
    limits = [f"{name} pinned to the {machine}" for name, machine in options.pins]
    if options.private:
        limits.append(f"{' and '.join(options.private)} kept private on the device")
    limits += [f"{name} sent as {format_bytes(size)}" for name, size in options.input_bytes]
    if options.single_tensor:
        limits.append("only one tensor crossing")
    if options.deadline_s is not None:
        limits.append(f"a deadline of {format_seconds(options.deadline_s)}")
    if options.memory_limit_bytes is not None:
        limits.append(f"{format_bytes(options.memory_limit_bytes)} of device memory")
    said = [
        f"Cuts minimize {aim}, with {', '.join(limits)}." if limits else f"Cuts minimize {aim}."
    ]
    if options.objective == "throughput":
        said.append(
            "That pipeline assumes that a client's steps overlap. Latencies and epochs are for a "
            "client that runs one step at a time."
        )
    if options.compute_w is not None:
        said.append(
            f"The device is taken to draw {options.compute_w:g} W while computing and "
            f"{options.idle_w:g} W while waiting, and its radio a power that is linear in the rate."
        )
    return said


def _headlines(study: Study, answer: Answer) -> dict[str, str]:
    plan = answer.best
    numbers = {
        "BestCut": plan.label,
        "Total": format_seconds(plan.total_s),
        "DeviceTime": format_seconds(plan.device_s),
        "TransferTime": format_seconds(plan.transfer_s),
        "EdgeTime": format_seconds(plan.edge_s),
        "ServerTime": format_seconds(plan.server_s),
        "Sent": format_bytes(plan.up_bytes),
        "AllDevice": format_value(plan.baselines.all_device_s, "seconds"),
        "AllServer": format_value(plan.baselines.all_server_s, "seconds"),
        "PipelineStep": format_seconds(plan.step_s),
        "Energy": format_value(plan.energy_j, "joules"),
        "Epoch": format_value(plan.epoch_s, "seconds"),
    }
    if study.recipe.is_calibrated:
        numbers |= _compression_headlines(study, answer)
    return numbers | {
        f"Over{key.title().replace('_', '')}": format_value(answer.speedup(key), "factor")
        for key in answer.baselines
    }


def _compression_headlines(study: Study, answer: Answer) -> dict[str, str]:
    """A workload with no calibration, among others that have one, gets a dash for each change."""
    plan = answer.best
    cells = change_cells(plan)
    plain = answer.baselines["uncompressed"]
    whole = answer.baselines["compressed_input"]
    allowed = whole and ("not allowed" if whole.violations else "allowed")
    values: dict[str, tuple[object, Kind]] = {
        "Cut": (plan.cut, "text"),
        "Codec": (plan.codec or "none", "text"),
        "Change": (cells.get("change"), "share"),
        "ChangeLow": (cells.get("change_low"), "share"),
        "ChangeHigh": (cells.get("change_high"), "share"),
        "ChangeBound": (cells.get("change_bound"), "share"),
        "MaxChange": (study.max_change, "share"),
        "CalibrationSamples": (plan.calibrated_on and plan.calibrated_on.samples, "text"),
        "Uncompressed": (plain and plain.total_s, "seconds"),
        "UncompressedCut": (plain and plain.cut, "text"),
        "CompressedInput": (whole and whole.total_s, "seconds"),
        "CompressedInputCodec": (whole and whole.codec, "text"),
        "CompressedInputChange": (whole and whole.change, "share"),
        "CompressedInputAllowed": (allowed, "text"),
    }
    return {name: format_value(value, kind) for name, (value, kind) in values.items()}


def _set(text: str) -> str:
    """As LaTeX, with a number and its unit on one line."""
    return re.sub(r"^([\d.]+) ", r"\1~", escapes.latex_breakable(text))


def slug(name: str) -> str:
    """Letters, digits and hyphens only."""
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:60] or "unnamed"


def macros(studies: list[Study], keys: list[str]) -> str:
    """`\\ptTotal` and the like for the first workload and link, and `\\ptget` for any."""
    plain = _headlines(studies[0], studies[0].answers[0])
    for result in studies[0].recipe.verifications[:1]:
        plain["MedianError"] = format_value(result.median_error, "percent")
        plain["WorstError"] = format_value(result.worst_error, "percent")
        plain["Regret"] = format_value(result.regret, "percent")
    lines = [
        "% Step times here are predicted, and energy is modelled.",
        *(f"\\newcommand{{\\pt{name}}}{{{_set(text)}}}" for name, text in plain.items()),
        r"\newcommand{\ptget}[1]{\ifcsname pt:#1\endcsname\csname pt:#1\endcsname"
        r"\else\PackageError{partitioner}{No number #1}{}\fi}",
    ]
    for study, key in zip(studies, keys, strict=True):
        for answer in study.answers:
            for name, text in _headlines(study, answer).items():
                full = f"pt:{key}/{slug(answer.link_name)}/{name}"
                lines.append(f"\\expandafter\\def\\csname {full}\\endcsname{{{_set(text)}}}")
    return "\n".join(lines) + "\n"
