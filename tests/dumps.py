"""Writes traces as docs/formats.md tells any other tool to."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def write_trace(folder: Path, records: list[dict]) -> Path:
    """Each record holds its array under "tensor", and any of the manifest's fields."""
    folder.mkdir()
    arrays = {str(i): np.ascontiguousarray(record["tensor"]) for i, record in enumerate(records)}
    save_file(arrays, folder / "data.safetensors")
    entries = [
        {field: value for field, value in record.items() if field != "tensor"}
        | {"file": "data.safetensors", "key": str(i)}
        for i, record in enumerate(records)
    ]
    manifest = {"format": "driftline-trace", "version": 1, "tensors": entries}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
