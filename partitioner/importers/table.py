"""Profiles as tables, in and out."""

import io
import itertools
import re
from pathlib import Path
from typing import Any

from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.files import PathLike, save_table
from partitioner.core.profile import Mode, Profile, Timing
from partitioner.core.spreadsheets import as_text, to_csv
from partitioner.importers.cells import Cells, read_cells
from partitioner.importers.columns import SIZES, TIMES, Column, find_columns, layers_named
from partitioner.importers.containers import parent_of, without_containers
from partitioner.importers.layers import Layer, build_profile
from partitioner.importers.numbers import NumberReader
from partitioner.importers.totals import Row, without_totals

# A name of these words alone, such as `input_ids` or `DataLoader`, but not `image_encoder`.
_INPUT_NAME = re.compile(
    r"(load|raw|[\W_])*(input|data|image|img|x|in)"
    r"(input|data|image|s|ids|batch|tensor|load(er|ing)?|[\W_\d])*",
    re.IGNORECASE,
)
_YES = ("yes", "true", "1", "x")
_NO = ("no", "false", "0", "")
# The input, of no size, that an exported node reads if it reads nothing.
_NOTHING = "(nothing)"
# An exported row: its name, times, output bytes, parameter bytes and inputs.
_Entry = tuple[str, Timing, int, int, list[str]]


def read_table(path: PathLike, mode: Mode | None) -> Profile:
    """With no `mode`, a table is for training if it has backward times."""
    cells = read_cells(path)
    columns, unread = find_columns(cells, may_train=mode != "inference")
    rows, container_notes = without_containers(_read_rows(cells, columns))
    rows, total_notes = without_totals(rows)
    notes = container_notes + total_notes
    if unread:
        notes.append(f"These columns are not read: {some_of(unread, 10)}.")

    layers: list[Layer] = []
    for row in rows:
        if not row.name:
            raise PartitionerError(f"{row.where} has an empty layer name.")
        if re.match(r"#\s*[^\d\s]", row.name):
            raise PartitionerError(f"{row.where} looks commented out. Delete it, or its #.")
        if row.fault:
            raise row.fault
        inputs = row.inputs if "inputs" in columns else [layer.name for layer in layers[-1:]]
        forward_s, backward_s, update_s = (row.figures.get(time, 0.0) for time in TIMES)
        timing = Timing(forward_s, backward_s, update_s)
        parameter_bytes = row.figures.get("parameter")
        if not inputs and timing.total_s:
            if parameter_bytes or not _INPUT_NAME.fullmatch(row.name):
                raise PartitionerError(
                    f"{row.where} must be the model's input, since it reads no other row, but "
                    f"{row.name!r} takes time. If it is an input, write times of 0. If it is a "
                    "layer, have it read a row with the input's size and times of 0."
                )
            notes.append(f"{row.name} is an input, so its time counts as 0.")
        output_bytes = row.figures["output"]
        layer = Layer(row.name, row.where, inputs or None, output_bytes, timing, parameter_bytes)
        layers.append(layer._replace(is_returned=row.is_returned))
    if "backward" not in columns and mode == "training":
        notes.append("The table has no backward times, so they count as 0.")
    mode = mode or ("training" if "backward" in columns else "inference")
    return build_profile(layers, Path(path).stem, mode, notes)


def _read_rows(cells: Cells, columns: dict[str, Column]) -> list[Row]:
    """A cell that is no number is no error yet, since a row of totals may have blanks."""
    numeric = {quantity: c for quantity, c in columns.items() if quantity in TIMES + SIZES}
    written = (row[column.position] for _, row in cells.rows for column in numeric.values())
    reader = NumberReader(written, cells.decimal_mark)
    names = [as_text(row[columns["layer"].position]) for _, row in cells.rows]
    known = set(names)
    rows = []
    for name, (number, row) in zip(names, cells.rows, strict=True):
        where = f"Row {number}"
        figures = {}
        fault = None
        for quantity, (position, heading, factor) in numeric.items():
            try:
                whole = heading.endswith("bytes")
                figure = reader.read(row[position], f"{where}: {heading}", whole=whole)
                figures[quantity] = factor * figure
            except PartitionerError as error:
                fault = fault or error
        inputs = []
        if "inputs" in columns:
            inputs = layers_named(as_text(row[columns["inputs"].position]), known)
        mark = as_text(row[columns["returned"].position]) if "returned" in columns else ""
        if mark.lower() not in _YES + _NO:
            fault = fault or PartitionerError(f"{where}: returned is {mark!r}. Write yes or no.")
        rows.append(Row(where, name, inputs, figures, fault, mark.lower() in _YES))
    return rows


def export_table(profile: Profile, path: PathLike) -> None:
    """Write the measured nodes as a CSV or xlsx table that `import_profile` reads."""
    if Path(path).suffix.lower() not in (".csv", ".xlsx"):
        raise PartitionerError(f"Cannot export to {path}. Its name must end in .csv or .xlsx.")
    graph = profile.graph
    sources = [
        t.name if t.producer is None else graph.nodes[t.producer].name for t in graph.tensors
    ]
    entries: list[_Entry] = [(t.name, Timing(0.0), t.size_bytes, 0, []) for t in graph.inputs]
    for node, timing, made in zip(graph.nodes, profile.timings, graph.products, strict=True):
        if timing:
            inputs = list(dict.fromkeys(sources[tensor] for tensor in node.inputs)) or [_NOTHING]
            size_bytes = sum(graph.tensors[tensor].size_bytes for tensor in made)
            entries.append((node.name, timing, size_bytes, node.parameter_bytes or 0, inputs))
    if any(entry[4] == [_NOTHING] for entry in entries):
        entries.insert(0, (_NOTHING, Timing(0.0), 0, 0, []))
    is_chain = all(b[4] == [a[0]] for a, b in itertools.pairwise(entries))
    if not is_chain and (spaced := next((e[0] for e in entries if len(e[0].split()) > 1), None)):
        raise PartitionerError(
            f"The name {spaced!r} has a space, so the inputs column cannot hold it."
        )
    needs_inputs = not is_chain or _may_be_misread(entries)
    returned = _returned(profile, sources, entries)
    rows: list[dict[str, Any]] = [
        {"layer": name, "forward_ms": timing.forward_s * 1e3}
        | (
            {"backward_ms": timing.backward_s * 1e3, "update_ms": timing.update_s * 1e3}
            if profile.mode == "training"
            else {}
        )
        | {"output_bytes": size_bytes}
        | ({} if graph.nodes[0].parameter_bytes is None else {"parameter_bytes": weight_bytes})
        | ({"inputs": " ".join(inputs)} if needs_inputs else {})
        | ({"returned": "yes" if name in returned else "no"} if returned else {})
        for name, timing, size_bytes, weight_bytes, inputs in entries
    ]
    save_table(
        path, _to_xlsx(rows) if Path(path).suffix.lower() == ".xlsx" else to_csv(rows).encode()
    )


def _returned(profile: Profile, sources: list[str], entries: list[_Entry]) -> set[str]:
    """The rows that the device gets back, or none if those are just the rows that nothing reads."""
    graph = profile.graph
    if not (graph.outputs and graph.complete and all(profile.timings)):
        return set()
    returned = {sources[tensor] for tensor in (*graph.outputs, *graph.written_back)}
    read = {name for *_, inputs in entries for name in inputs}
    return set() if returned == graph.index.keys() - read else returned


def _may_be_misread(chain: list[_Entry]) -> bool:
    """Whether, without its inputs, a layer could be taken for a container or a total."""
    rows = [
        Row("", name, [], {"forward": timing.forward_s, "output": size_bytes}, None)
        for name, timing, size_bytes, _, _ in chain
    ]
    names = {row.name for row in rows}
    # By their names alone, since people replace an export's times.
    if any(parent_of(name, names) for name in names):
        return True
    try:
        _, notes = without_totals(rows)
    except PartitionerError:
        return True
    return bool(notes)


def _to_xlsx(rows: list[dict[str, Any]]) -> bytes:
    import openpyxl

    book = openpyxl.Workbook()
    for values in (rows[0], *(row.values() for row in rows)):
        book.active.append(list(values))
    for cell in itertools.chain.from_iterable(book.active.iter_rows()):
        if isinstance(cell.value, str):
            cell.data_type = "s"  # Text, even if it starts with an equals sign.
    book.save(content := io.BytesIO())
    return content.getvalue()
