"""Which operators run a plan, and on which prepared weights."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor

from s4ext.devices import named_dtype
from s4ext.errors import BackendError, S4Warning
from s4ext.evaluation.calibration import Calibration, Int8Check, check_choices
from s4ext.evaluation.call_shapes import ByShape, CallShape
from s4ext.evaluation.contenders import CONTENDERS, contenders_on, operators_of, why_unsupported
from s4ext.evaluation.moves import Untraceable
from s4ext.evaluation.plan import Plan, first_shape
from s4ext.evaluation.program import Program, Routines
from s4ext.evaluation.walk import walk
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops import library
from s4ext.ops.kernels import Kernels
from s4ext.ops.operators import Operators
from s4ext.supernet.network import Network

BACKENDS = ("auto", *CONTENDERS)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8)

Walker = Callable[[Tensor], Iterator[Tensor]]
"""From a batch of first inputs to the logits of a plan's leaves, in groups."""


def default_backend(device: torch.device, dtype: torch.dtype) -> str:
    """ "auto" reads a clock, and on a CPU a score must not depend on timing noise."""
    return "native" if device.type == "cpu" and dtype in library.DTYPES["cpu"] else "auto"


def why_refused(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """In a float type "auto" always has PyTorch. In int8 it has only the native kernels."""
    if backend == "auto" and dtype != torch.int8:
        return None
    return why_unsupported("native" if backend == "auto" else backend, device, dtype)


class Backend:
    """The choice of operators for one device and type.

    `dtype` is always a float type. With `int8` it is the device's fastest, for what stays float.
    """

    def __init__(
        self,
        name: str | None,
        device: torch.device,
        dtype: torch.dtype | str | None,
        choices: Mapping[str, str] | None,
    ) -> None:
        if name is not None and name not in BACKENDS:
            raise BackendError(f"backend is one of {', '.join(BACKENDS)}, not {name!r}")
        dtype = named_dtype(dtype) if isinstance(dtype, str) else dtype
        if dtype is not None and dtype not in _DTYPES:
            raise BackendError(f"dtype is one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        check_choices(choices)
        self.device, self.int8 = device, dtype == torch.int8
        self.dtype = library.fastest_dtype(device) if self.int8 or not dtype else dtype
        name = name or ("auto" if choices else default_backend(device, self.dtype))
        if obstacle := why_refused(name, device, dtype or self.dtype):
            fix = "Choose a float dtype" if self.int8 else 'backend="torch" runs anywhere'
            raise BackendError(f"{obstacle}. {fix}.")
        self.contenders = self._for_auto() if name == "auto" else [name]
        self._operators: dict[str, Operators] = {}
        self.calibration: Calibration | None = None
        if self.int8 and name == "auto":
            self.calibration = Int8Check(device, self.dtype)
        elif len(self.contenders) > 1:
            self.calibration = Calibration(device, self.dtype, choices or {})
        self._mixed = cast(Operators, ByShape(self._chosen_for))

    def _for_auto(self) -> list[str]:
        if self.int8:
            return ["native"]
        if (self.device.type, self.dtype) == ("cuda", torch.float32):
            return ["torch"]
        names = contenders_on(self.device, self.dtype)
        if obstacle := why_unsupported("native", self.device, self.dtype):
            others = "PyTorch and Triton" if "triton" in names else "PyTorch"
            warnings.warn(f"{obstacle}: using {others}", S4Warning, stacklevel=5)
        return names

    def _chosen_for(self, shape: CallShape, x: Tensor) -> Operators:
        assert self.calibration
        chosen = None if shape in self.calibration.unchecked else self.calibration.chosen.get(shape)
        return self._operators_of(chosen or "torch")

    def _operators_of(self, contender: str) -> Operators:
        """Made on first use, since Triton is slow to import, and may be broken."""
        if contender not in self._operators:
            self._operators[contender] = operators_of(contender)
        return self._operators[contender]

    @property
    def _in_use(self) -> str:
        """A contender, "mixed", or "auto" until it has chosen."""
        if not self.calibration:
            return self.contenders[0]
        chosen = self.calibration.chosen | dict.fromkeys(self.calibration.unchecked, "torch")
        used = set(chosen.values()) or {"auto"}
        return used.pop() if len(used) == 1 else "mixed"

    @property
    def name(self) -> str:
        return f"{self._in_use}-{self.device.type}"

    def operators(self, images: int) -> Operators:
        """For batches of so many images."""
        on_gpu = self.device.type != "cpu"
        if on_gpu and self.calibration and self.calibration.is_host_bound(images):
            return self._operators_of("native")
        return self._operators_of(self._in_use) if self._in_use in CONTENDERS else self._mixed

    @property
    def choices(self) -> dict[str, str] | None:
        if self.int8 or not self.calibration:
            return None
        chosen = {str(shape): name for shape, name in self.calibration.chosen.items()}
        return self.calibration.given | chosen or None


class Session:
    """A back end with a network's weights as they are now."""

    def __init__(self, network: Network, backend: Backend) -> None:
        self.backend = backend
        self._network = network
        self._weights: PreparedWeights | None = None

    @property
    def weight_itemsize(self) -> int:
        """The bytes of a prepared weight's element."""
        backend = self.backend
        packs = backend.device.type == "cpu" and "native" in backend.contenders
        widened = packs and library.fastest_dtype(backend.device) == torch.float32
        return torch.float32.itemsize if widened else backend.dtype.itemsize

    def walker(self, plan: Plan, images: int) -> Walker:
        """In C++ if the plan takes the native kernels alone, and else in Python."""
        backend, ops = self.backend, self.backend.operators(images)
        # Only a CPU's kernels read weights in a form of their own.
        if not self._weights or (self._weights.ops is not ops and backend.device.type == "cpu"):
            self._weights = PreparedWeights(self._network, ops, backend.dtype, backend.int8)
        weights = copy.copy(self._weights)
        weights.ops = ops
        weights.make_room(plan.refits, plan.room)
        if isinstance(ops, Kernels):
            with suppress(Untraceable):
                program = Program(plan, first_shape(self._network), self._routines, weights)
                return partial(program.walk, ops)
        return partial(walk, plan, weights)

    @cached_property
    def _routines(self) -> Routines:
        return Routines.of(self._network, self.backend.dtype, self.backend.int8)
