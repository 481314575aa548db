"""One subnet as a plain module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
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
    """Holds one subnet's weights and nothing else. It runs on PyTorch's own operators.

    The constructor gives fresh weights. `Supernet.extract` and `Model.load` give trained ones.

    Args:
        family: such as `ViT(...)`.
        subnet: the architecture within it. One that chooses an `image_size` gives that size to the
            model's family and preprocessing.
        preprocessing: how uint8 images become inputs. The default is the family's own, or else a
            mean and a deviation of 0.5.
        class_names: a name for each output.

    Raises:
        S4Error: if these do not fit the family.
    """

    def __init__(
        self,
        family: Family,
        subnet: Subnet,
        preprocessing: Preprocessing | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        if isinstance(family, Family):
            given, family = family.image_size, family.of_model(subnet)
            if preprocessing and preprocessing.image_size == given:
                preprocessing = replace(preprocessing, image_size=family.image_size)
        super().__init__(family, subnet, preprocessing, class_names)
        self.subnet = subnet
        self._steps = family.steps(subnet)

    def forward(self, images: Tensor, drop_path: float = 0.0, *, fused: bool = False) -> Tensor:
        """Run the model.

        Args:
            images: [images, channels, height, width]. Floats count as normalised, and uint8 images
                of any size get `preprocessing`.
            drop_path: in training mode, the last branch's chance to be dropped for an image.
            fused: run as `train` does, which is faster: on the training kernels, and only the
                tokens that the head reads. It gives first derivatives only, by `backward`.

        Returns:
            [images, num_classes]: logits, or a backbone's features.

        Raises:
            S4Error: if the images have the wrong shape or type.
        """
        return self._run(self._steps, images, drop_path, fused)

    def steps(self, subnet: Subnet) -> tuple[Step, ...]:
        if subnet != self.subnet:
            raise S4Error(f"this model is {self.subnet}, not {subnet}")
        return self._steps

    @property
    def covering_subnets(self) -> Sequence[Subnet]:
        return [self.subnet]

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `model.safetensors` into `folder`, whole or not at all."""
        save_network(self, Path(folder, _FILE), {"subnet": self.subnet.to_dict()})

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Model:
        """The model that `save` wrote to `folder`, on the CPU and in evaluation mode.

        Raises:
            S4Error: if its file is missing, damaged, or from a newer release.
        """
        return load_network(
            Path(folder, _FILE),
            lambda header, family, *rest: cls(family, Subnet.from_dict(header["subnet"]), *rest),
        ).eval()

    def extra_repr(self) -> str:
        return f"{self.family}, {self.subnet}"
