"""Which operators run each kind of step."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import torch

from s4ext.errors import BackendError, S4Warning
from s4ext.evaluation.calibration import calibrate, kind_of
from s4ext.evaluation.weights import PreparedWeights
from s4ext.families.step import Step
from s4ext.ops import library
from s4ext.ops.blas import BLAS
from s4ext.ops.kernels import Kernels
from s4ext.supernet.network import Network

BACKENDS = ("auto", "native", "torch")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Backend:
    """The choice of operators for one device and type."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype | None,
        choices: Mapping[str, str] | None,
    ) -> None:
        if name not in BACKENDS:
            raise BackendError(f"backend is one of {', '.join(BACKENDS)}, not {name!r}")
        if dtype is not None and dtype not in _DTYPES:
            raise BackendError(f"dtype is one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        self.device = device
        self.dtype = dtype or library.fastest_dtype(device)
        self.choices = dict(choices) if choices and name == "auto" else None
        self.kernels = Kernels()
        self._name = name
        obstacle = library.why_unsupported(device, self.dtype)
        if obstacle and name == "native":
            raise BackendError(f'{obstacle}. backend="torch" runs anywhere.')
        if obstacle and name == "auto":
            self._name, self.choices = "torch", None
            if (device.type, self.dtype) != ("cuda", torch.float32):
                warnings.warn(f"{obstacle}: using PyTorch", S4Warning, stacklevel=4)

    @property
    def name(self) -> str:
        used = set(self.choices.values()) if self.choices else {self._name}
        return f"{used.pop() if len(used) == 1 else 'mixed'}-{self.device.type}"

    @property
    def undecided(self) -> bool:
        return self._name == "auto" and self.choices is None

    def is_native(self, step: Step) -> bool:
        return (self.choices or {}).get(kind_of(step), self._name) != "torch"

    def weight_bytes(self, network: Network) -> int:
        """A bound on the prepared weights, with their padding and one cast in progress."""
        sizes = [parameter.numel() for parameter in network.parameters()] + network.slice_sizes
        packs = self.device.type == "cpu" and self._name != "torch"
        widened = packs and library.fastest_dtype(self.device) == torch.float32
        element = torch.float32.itemsize if widened else self.dtype.itemsize
        return (sum(sizes) * 9 // 8 + 2 * max(sizes)) * element


class Session:
    """A back end with a network's weights as they are now."""

    def __init__(self, network: Network, backend: Backend) -> None:
        self.backend = backend
        self._network = network
        self._native = PreparedWeights(network, backend.kernels, backend.dtype)
        self._pytorch = PreparedWeights(network, BLAS, backend.dtype)

    def decide(self, steps: Sequence[Step], batch: int) -> None:
        backend = self.backend
        backend.choices = calibrate(self._network, steps, self._native, backend.dtype, batch)

    def weights_for(self, step: Step) -> PreparedWeights:
        return self._native if self.backend.is_native(step) else self._pytorch
