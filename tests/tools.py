"""Programs that some tests need, and that a developer's machine may lack."""

import os

import pytest

from testkit.corpus import gguf_ports


def require(found, complaint):
    """Skips the test if the tool was not found. In CI it fails, so that green means it ran."""
    if not found:
        (pytest.fail if os.getenv("CI") else pytest.skip)(complaint)
    return found


def require_llama_cpp():
    require(gguf_ports.has_llama_cpp(), "no llama.cpp on PATH; `make test` installs it")
