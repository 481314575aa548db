"""What all model families share, and the registry that names them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from s4ext.errors import S4Error
from s4ext.families.paper import FORMULAS, paper_count
from s4ext.space import Layout, Subnet, count, steps_of
from s4ext.space.layout import REGISTERED
from s4ext.space.values import checked_integer, shown
from s4ext.steps.front_end import FrontEnd
from s4ext.steps.step import Step

FAMILIES: dict[str, type[Family]] = REGISTERED
MAX_IMAGE_SIZE = 8192


class Family(Layout[Step]):
    """A frozen dataclass that lays out the steps of its subnets.

    A subclass gives `dimensions` and `layout`, and may give `check_choices`, `costs` and `cost`.
    Giving it a `name` registers it, so that configs and saved networks can name it.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    image_size: int
    in_chans: int
    num_classes: int
    refit: bool = False
    outputs_features: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls

    def steps(self, subnet: Subnet) -> tuple[Step, ...]:
        """What `subnet` runs, in order. Raises `S4Error` if this family cannot build it."""
        return steps_of(self, subnet)

    def count_params(
        self, subnets: Subnet | Sequence[Subnet], formula: str = "exact"
    ) -> NDArray[np.int64]:
        """Each subnet's parameters, without building it.

        Args:
            subnets: One subnet or many.
            formula: "exact" gives the extracted model's `numel`, and "paper" the paper's Eq. 7-10.

        Returns:
            An array or, for a single subnet, a `numpy.int64`.

        Raises:
            S4Error: If this family cannot build a subnet.
        """
        if formula not in ("exact", "paper"):
            raise S4Error(f'formula is "exact" or "paper", not {formula!r}')
        if formula == "exact" or self.name not in FORMULAS:
            return count(self, subnets, "params")
        sizes = np.array(paper_count(self, subnets), dtype=np.int64)
        return sizes[()]

    def count_macs(self, subnets: Subnet | Sequence[Subnet]) -> NDArray[np.int64]:
        """The multiply-adds of one subnet, or of each of `subnets`, for one image.

        They cover linear layers, convolutions and attention's two matrix multiplications, but no
        position terms.
        """
        return count(self, subnets, "macs")

    def preprocessing(self) -> tuple[Any, ...] | None:
        """Each channel's mean and std, and perhaps a `Geometry`, where the family decides them."""
        return None

    def of_model(self, subnet: Subnet) -> Family:
        """The family of a `Model` that holds only `subnet`, which may take smaller images."""
        return self

    def front_end(self, largest: Subnet) -> FrontEnd | None:
        """What feeds the first step of `largest` and of all smaller subnets, if not the images."""
        return None

    def stream_tensors(self, subnet: Subnet) -> dict[str, int] | None:
        """The parameters of `subnet` that write to the residual stream outside its branches.

        Each comes with the axis of its width. None if the stream cannot be rotated, which cutting
        its width needs.
        """
        return None

    @classmethod
    def options_beside(cls, options: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Saved options, with any files that they name looked for in `folder` too."""
        return options

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @staticmethod
    def from_dict(fields: Mapping[str, Any], saved_in: Path | None = None) -> Family:
        """The family whose `to_dict` is `fields`. Its files may lie in the folder `saved_in`."""
        options = dict(fields)
        name = options.pop("name", None)
        if name not in FAMILIES:
            raise S4Error(f"unknown family {name!r}: choose from {', '.join(FAMILIES)}")
        if saved_in is not None:
            options = FAMILIES[name].options_beside(options, saved_in)
        try:
            return FAMILIES[name](**options)
        except TypeError as error:
            raise S4Error(f"the options of family {name!r} are wrong: {error}") from None

    def _require_counts(self, *fields: str) -> None:
        """Store these fields as plain positive integers, or refuse them."""
        for field in fields:
            value = checked_integer(field, getattr(self, field), 1)
            if field == "image_size" and value > MAX_IMAGE_SIZE:
                raise S4Error(f"image_size is at most {MAX_IMAGE_SIZE:,}, not {shown(value)}")
            object.__setattr__(self, field, value)


def nearest_multiples(value: int, factor: int) -> str:
    below = value - value % factor
    return " or ".join(str(each) for each in (below, below + factor) if each)
