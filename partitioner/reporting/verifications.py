"""What `verify` measured, as tables and as text."""

from partitioner.core.profile import LARGE_DRIFT
from partitioner.core.replay import Replay
from partitioner.core.units import format_number, format_rate, format_seconds
from partitioner.core.verification import Verification, VerifiedCut
from partitioner.reporting.table import Column, Table


def verification_table(result: Verification) -> Table:
    """Predicted against measured, in all and by part."""
    columns = [
        Column("cut", "Cut"),
        Column("predicted_s", "Predicted", "seconds"),
        Column("measured_s", "Measured", "seconds"),
        Column("error", "Error", "percent"),
    ]
    for part, title in (("device", "Dev."), ("transfer", "Link"), ("server", "Srv.")):
        columns += [
            Column(f"predicted_{part}_s", f"{title} P", "seconds"),
            Column(f"measured_{part}_s", f"{title} M", "seconds"),
        ]
    rows = result.rows()
    for row in rows:
        if row["chosen"]:
            row["cut"] += " (chosen)"
        if not row["allowed"]:
            row["cut"] += " (not allowed)"
    caption = f"{_what_was_timed(result)} {verification_link(result)}"
    return Table(caption, [*columns, Column("output_error", "Output diff.", "small")], rows)


def _what_was_timed(result: Verification) -> str:
    batch = f", for a batch of {result.batch_size}" if (result.batch_size or 1) > 1 else ""
    said = f"Predicted (P) against measured (M) step time{batch}."
    if result.figure == "step_s":
        said = (
            f"Predicted (P) against measured (M) time for each frame of a stream{batch}. The parts "
            "are those of a frame that runs alone."
        )
    if any(cut.micro_batches > 1 for cut in result.cuts):
        said += " With micro-batches, the link's part is what the other two leave of the total."
    return said


def verification_link(result: Verification) -> str:
    """One sentence on the link that was used."""
    kind = "emulated, by pacing a connection" if result.emulated else "real"
    return f"The link was {kind}: {result.link.describe()}."


def verification_lines(result: Verification) -> list[str]:
    """The verdict."""
    fastest = "the fastest" if all(cut.allowed for cut in result.cuts) else "the fastest allowed"
    if result.regret:
        ranking = (
            f"Timed again in turns, the chosen cut was {result.regret:.1%} slower than {fastest}, "
            f"{result.fastest}."
        )
    elif result.rivals:
        ranking = f"Timed again in turns, the chosen cut was {fastest}."
    elif sum(cut.allowed for cut in result.cuts) > 1:
        ranking = f"Of the cuts that were run, the chosen one was clearly {fastest}."
    else:
        ranking = "No other allowed cut was run."
    gains = []
    if gain := result.gain_from_micro_batches:
        gains.append(
            f"The chosen plan was {format_number(gain)}× as fast as the fastest allowed one that "
            "ran without micro-batches."
        )
    return [
        f"The prediction was off by a median {result.median_error:.1%}, and at worst by "
        f"{result.worst_error:.1%}.",
        ranking,
        *gains,
        *(
            f"All on the device, which uses no link, was itself off by {abs(cut.error):.1%}: the "
            "device did not run as it did when it was profiled."
            for cut in result.cuts
            if _shows_drift(cut, result)
        ),
        *result.notes,
    ]


def _shows_drift(cut: VerifiedCut, result: Verification) -> bool:
    """A stream's own work for each frame is no sign that the device has changed."""
    if cut.predicted.server_s or abs(cut.error) <= LARGE_DRIFT:
        return False
    off_s = abs(cut.predicted.device_s - cut.measured.device_s)
    return result.figure == "total_s" or off_s > LARGE_DRIFT * cut.measured.device_s


def replay_table(result: Replay) -> Table:
    """One row for each client."""
    columns = [
        Column("client", "Client"),
        Column("frames", "Frames"),
        Column("predicted_s", "Predicted", "seconds"),
        Column("mean_s", "Mean", "seconds"),
        Column("worst_s", "Worst", "seconds"),
        Column("moves", "Moves"),
        Column("fallbacks", "Fell back"),
    ]
    names = {
        "following": "follows the link",
        "fixed": f"fixed: {result.fixed.frames[0].cut}",
        "foreseeing": "knows the rates ahead",
    }
    caption = (
        f"The latency of frames run one after another, over {format_seconds(result.duration_s)} of "
        f"the trace from {format_seconds(result.start_s)} on. The link was emulated, with a mean "
        f"{format_rate(result.mean_uplink_bps)} up and {format_rate(result.mean_downlink_bps)} "
        f"down, and a {format_seconds(result.rtt_s)} round trip."
    )
    if result.remote:
        caption += " The real link to the server came on top of it."
    return Table(
        caption, columns, [row | {"client": names[row["client"]]} for row in result.rows()]
    )


def replay_line(result: Replay) -> str:
    """The verdict."""
    mean_s = result.following.mean_s
    return (
        f"Following the link took {format_number(mean_s / result.fixed.mean_s)}× the mean latency "
        f"of the best fixed cut, and {format_number(mean_s / result.foreseeing.mean_s)}× that of "
        "knowing the rates ahead."
    )
