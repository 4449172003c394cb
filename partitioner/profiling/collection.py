"""Profiling many models into a folder, and going on from where that was interrupted."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, make_folder
from partitioner.core.library import load_profile
from partitioner.core.profile import Machine, Mode, parse_mode
from partitioner.execution import make_optimizer
from partitioner.hardware import choose_device, describe_machine, kernel_switches, set_threads
from partitioner.introspection.bytecode import digests
from partitioner.introspection.places import Outside, Place
from partitioner.introspection.reach import Reach
from partitioner.introspection.sandbox import Sandbox
from partitioner.profiling.profiler import profile
from partitioner.tracing import node_settings
from partitioner.workloads import Workload, find_batch, traced_on_cpu, workload

# torch calls these methods of modules, autograd functions and optimizers, so no user's code does.
_CALLED_BY_TORCH = ("forward", "backward", "setup_context", "step")


def profile_all(
    models: Sequence[str],
    folder: PathLike,
    *,
    modes: Sequence[str] = ("training", "inference"),
    batches: Sequence[int | list[int] | None] = (),
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> Iterator[tuple[str, str | PartitionerError]]:
    """Write `MODEL-MODE-bBATCH.json` for each combination, unless it is there already.

    A list among `batches` gives one `MODEL-MODE.json` that holds all of its sizes.
    Gives each file's name with what became of it. One model's failure does not stop the rest.
    """
    wanted = [parse_mode(mode) for mode in modes]
    _machine(device, threads)  # A bad option fails once, and not for each model.
    make_folder(folder)
    sources: dict[Path, str] = {}
    for model, batch in itertools.product(models, batches or [None]):
        try:
            several: dict[str, Any] = (
                {"batch_sizes": sorted(set(batch))} if isinstance(batch, list) else {}
            )
            work = workload(model, batch=None if isinstance(batch, list) else batch)
            # Building a model can set torch's switches.
            machine = _machine(device, threads)
            batch_size = find_batch(work).size
            size = f"-b{batch_size}" if batch_size and not several else ""
            for mode in wanted:
                path = Path(folder) / (
                    re.sub(r"[^\w.-]", "_", f"{work.name}-{mode}{size}") + ".json"
                )
                if sources.setdefault(path, model) != model:
                    raise PartitionerError(
                        f"It and {sources[path]} would both be {path.name}. Rename one."
                    )
                digest = _digest(work, mode, options | several)
                if path.exists():
                    _check_is_current(path, machine, digest)
                    yield path.name, "already there"
                    continue
                measured = profile(
                    work, mode=mode, device=device, threads=threads, **options | several
                )
                assert measured.method
                replace(measured, method=replace(measured.method, digest=digest)).save(path)
                yield path.name, "measured"
        except PartitionerError as error:
            yield model, error


def _machine(device: str | None, threads: int | None) -> Machine:
    with Sandbox():
        set_threads(threads)
        return describe_machine(choose_device(device))


def _check_is_current(path: Path, machine: Machine, digest: str) -> None:
    """A measurement is never replaced unasked, and never passed off as another's."""
    earlier = load_profile(path)
    if earlier.machine != machine:
        origin = earlier.machine.describe() if earlier.machine else "imported"
        raise PartitionerError(
            f"{path} is from another machine or set-up ({origin}). Use a new folder."
        )
    if earlier.scale != 1 or not earlier.method or earlier.method.digest != digest:
        raise PartitionerError(
            f"{path} was measured before the model or the options changed, or by another command. "
            "Delete it, or use a new folder."
        )


def _digest(work: Workload, mode: Mode, options: dict[str, Any]) -> str:
    """Of all that decides what is measured, as far as one traced step shows it."""
    with traced_on_cpu(work, mode) as program:
        settings = node_settings(program, {m: m.training for m in work.model.modules()})
    # A note holds line numbers, which an edit elsewhere in the file would change.
    facts: list[Any] = [replace(program.graph, notes=()), settings]
    facts += [action.code for action in program.recording.actions]
    facts += [(action.no_grad, action.autocast) for action in program.recording.actions]
    # Strides show the memory format, of weights too.
    facts += [(v.shape, v.strides, v.dtype, v.needs_gradient) for v in program.recording.values]
    facts.append(kernel_switches())
    facts += [item for item in sorted(options.items()) if item[0] != "progress"]
    trained = work.model.parameters() if mode == "training" else ()
    if optimizer := make_optimizer(work.optimizer, trained):
        facts.append(type(optimizer).__name__)
        facts += [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    facts.append(_code_digests(work, type(optimizer)))
    return hashlib.sha256(msgspec.json.encode(facts, enc_hook=repr)).hexdigest()[:16]


def _code_digests(work: Workload, optimizer: type) -> list[tuple[str, str]]:
    """Of all the user's code that a step can reach. A trace does not see the backward pass."""
    # Children come first, so that the search's limit on depth cuts none of them short.
    roots = (*reversed(list(work.model.modules())), work.loss, optimizer)
    with Sandbox(work.model, work.loss) as sandbox:
        reach = Reach((), sandbox)
        reach.words.update(_CALLED_BY_TORCH)
        _, code = reach.of(Place(Outside(roots)), roots)
    return sorted(digests(code).items())
