"""Write the JSON Schema of each file format into docs/schemas."""

import json
from pathlib import Path

import msgspec

from partitioner.core.documents import DOCUMENTS

FOLDER = Path(__file__).parents[1] / "docs" / "schemas"


def without_prose(schema):
    if not isinstance(schema, dict):
        return schema
    return {key: without_prose(value) for key, value in schema.items() if key != "description"}


def schema_of(kind):
    header = {"format": {"const": f"partitioner-{kind.FORMAT}"}, "version": {"const": kind.VERSION}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "properties": header,
        "required": list(header),
        **without_prose(msgspec.json.schema(kind)),
    }


if __name__ == "__main__":
    for kind in DOCUMENTS:
        (FOLDER / f"{kind.FORMAT}.json").write_text(json.dumps(schema_of(kind), indent=1) + "\n")
