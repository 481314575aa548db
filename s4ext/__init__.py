"""Size-aware search for vision transformers, on native CUDA and CPU kernels."""

# ruff: noqa: F403, F405
import sys as _sys
import typing as _typing
from importlib import import_module as _import_module
from pathlib import Path as _Path

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Budget",
    "BudgetError",
    "Candidate",
    "Data",
    "Epoch",
    "Evaluator",
    "Exploration",
    "Generation",
    "Iteration",
    "Model",
    "Preprocessing",
    "S4Error",
    "S4Warning",
    "SearchResult",
    "SearchSpace",
    "Subnet",
    "Subnets",
    "Supernet",
    "ViT",
    "evolve",
    "explore",
    "load_data",
    "load_model",
    "ops",
    "train",
]


def _started_as_command() -> bool:
    """Whether Python was told to run the `s4ext` script, or `-m s4ext`."""
    program = _sys.orig_argv[-len(_sys.argv) :][:1]
    return [_Path(name).name for name in program] == ["s4ext"]


# A program may use `torch.ops.s4ext` right after importing this package, so all of it loads now.
# Only the command line waits until a name is used: `--help` should not take PyTorch's seconds.
if _typing.TYPE_CHECKING or not _started_as_command():
    from s4ext._public import *
else:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return _import_module("s4ext.ops")
        if name not in __all__:
            raise AttributeError(f"module 's4ext' has no attribute {name!r}")
        return getattr(_import_module("s4ext._public"), name)
