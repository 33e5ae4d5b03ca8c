"""The one error driftline raises: what went wrong, where, and what to try."""

import importlib
from types import ModuleType


class Error(Exception):
    """A run that cannot go on. The command line exits with 2 for it."""

    def __init__(self, what: str, *, where: str = "", note: str = "", help: str = "") -> None:
        self.parts = {"what": what, "where": where, "note": note, "help": help}
        labels = {"what": "", "where": "  --> ", "note": "  note: ", "help": "  help: "}
        super().__init__("\n".join(labels[k] + text for k, text in self.parts.items() if text))


def summarize(error: BaseException) -> str:
    """Another library's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


def require(module: str, purpose: str, package: str = "") -> ModuleType:
    """Imports a package of the user's, or says how to get it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        name = {"torch": "PyTorch"}.get(module, package or module)
        raise Error(
            f"{name} is needed {purpose}, and cannot be imported",
            note=summarize(error),
            help=f"install it beside driftline: pip install {package or module}",
        ) from error
