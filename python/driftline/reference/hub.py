"""Reads the small files that say which library a Hugging Face id or folder belongs to."""

import json
import os
from pathlib import Path
from typing import Any

from driftline.errors import require


def read_json(source: str, name: str, revision: str | None) -> Any:
    """None if the file cannot be had or parsed: the library that needs it will say why."""
    try:
        if os.path.isdir(source):
            return json.loads(Path(source, name).read_bytes())
        hub = require("huggingface_hub", "for a Hugging Face reference")
        return json.loads(Path(hub.hf_hub_download(source, name, revision=revision)).read_bytes())
    except Exception:
        return None


def read_settings(source: str, name: str, revision: str | None) -> dict[str, Any]:
    found = read_json(source, name, revision)
    return found if isinstance(found, dict) else {}
