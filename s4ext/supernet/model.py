"""One subnet as a plain module."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.preprocessing import Preprocessing
from s4ext.space import Subnet
from s4ext.steps.step import Step
from s4ext.supernet.network import Network
from s4ext.supernet.storage import load_network, save_network

_FILE = "model.safetensors"


class Model(Network):
    """Holds one subnet's weights and nothing else. It runs on PyTorch's own operators."""

    def __init__(
        self,
        family: Family,
        subnet: Subnet,
        preprocessing: Preprocessing | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(family, subnet, preprocessing, class_names)
        self.subnet = subnet
        self._steps = family.steps(subnet)

    def forward(self, images: Tensor, drop_path: float = 0.0) -> Tensor:
        """Logits. Float images count as normalised; uint8 images get `preprocessing`."""
        return self._run(self._steps, images, drop_path)

    def steps(self, subnet: Subnet) -> tuple[Step, ...]:
        if subnet != self.subnet:
            raise S4Error(f"this model is {self.subnet}, not {subnet}")
        return self._steps

    @property
    def covering_subnets(self) -> Sequence[Subnet]:
        return [self.subnet]

    def save(self, folder: str | PathLike[str]) -> None:
        save_network(self, Path(folder, _FILE), {"subnet": self.subnet.to_dict()})

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Model:
        """The saved model, on the CPU and in evaluation mode."""
        return load_network(
            Path(folder, _FILE),
            lambda header, family, *rest: cls(family, Subnet.from_dict(header["subnet"]), *rest),
        ).eval()

    def extra_repr(self) -> str:
        return f"{self.family}, {self.subnet}"
