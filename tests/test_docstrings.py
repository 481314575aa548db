"""Every public function, class and method has a docstring that names each of its arguments."""

import inspect
import re

import pytest

import s4ext
from s4ext.families import Family
from s4ext.families.mlp import Mlp
from s4ext.families.step import Step, layer_shapes
from s4ext.report import write_report
from s4ext.space import Decision

EXPORTED = [getattr(module, name) for module in (s4ext, s4ext.ops) for name in module.__all__]
PUBLIC = [*filter(callable, EXPORTED), Family, Mlp, Step, layer_shapes, write_report, Decision]
# Only s4ext itself makes these.
NEVER_CALLED = (s4ext.Data, s4ext.Subnets)


def unnamed(function, *docstrings):
    arguments = inspect.signature(function).parameters.keys() - {"self", "cls"}
    words = set(re.findall(r"\w+", " ".join(filter(None, docstrings))))
    return sorted(name for name in arguments - words if not name.startswith("_"))


def gaps(public):
    """The arguments that are left out, by the name of what takes them."""
    # A dataclass with no docstring is given its signature as one.
    text = public.__doc__ or ""
    if not text or text.startswith(f"{public.__name__}("):
        return {public.__name__: "no docstring"}
    found = {}
    if not inspect.isclass(public):
        found[public.__name__] = unnamed(public, text)
    elif not issubclass(public, BaseException):
        if public not in NEVER_CALLED:
            inherited = (each.__doc__ for each in public.__mro__ if is_ours(each))
            found[public.__name__] = unnamed(public, *inherited)
        for name, method in inspect.getmembers(public, inspect.isroutine):
            if not name.startswith("_") and is_ours(method):
                found[method.__qualname__] = unnamed(method, inspect.getdoc(method))
    return {name: missing for name, missing in found.items() if missing}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("s4ext")


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_each_argument_is_named(public):
    assert gaps(public) == {}


def test_a_gap_is_found():
    def scale(images, factor):
        """Multiplies the images."""

    assert gaps(scale) == {"scale": ["factor"]}
