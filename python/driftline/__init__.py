"""Find where a model's port to an inference engine goes wrong."""

# The console script imports this package on every run, so nothing here may be slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from driftline.api import Result, check, convert, tune
    from driftline.errors import Error
    from driftline.recording import record

__all__ = ["Error", "Result", "check", "convert", "record", "tune"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'driftline' has no attribute {name!r}")
    import importlib

    home = {"Error": "errors", "record": "recording"}.get(name, "api")
    return getattr(importlib.import_module(f"driftline.{home}"), name)
