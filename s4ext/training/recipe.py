"""The settings of one training job."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from s4ext.errors import S4Error
from s4ext.training.sampling import Sampling
from s4ext.validation import validated

MAX_EPOCHS = 1_000_000

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "deit": {
        "optimizer": "adamw",
        "min_epochs": 300,
        "batch_size": 512,
        "clip_grad": 0.0,
        "drop_path": 0.1,
        "flip": True,
        "min_crop_area": 0.08,
        "rand_augment": 9,
        "mixup": 0.8,
        "cutmix": 1.0,
        "erasing": 0.25,
    },
}

_WITH_ADAMW: dict[str, Any] = {"optimizer": "adamw", "lr": 2e-3, "sampling": "single"}
"""The defaults that follow that optimizer."""
UNSTATED: dict[str, Any] = {"optimizer": "adamw", "relative_lr": False}
"""What trainings had before there were these settings."""

_Share = Annotated[float, Field(ge=0, le=0.9)]
_LENGTHS = ("epochs", "min_epochs", "min_steps")
_MIN_EPOCHS, _MIN_STEPS = 10, 500
# So few images are soon learnt by heart, and a run writes a checkpoint after each epoch.
_MOST_EPOCHS_FOR_STEPS = 300
_DEIT_LR, _DEIT_LR_BATCH = 5e-4, 512
_DEIT_WARMUP_EPOCHS, _DEIT_MOST_WARMUP = 5, 0.04


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults suit small models and short schedules. docs/training.md has each setting.

    Without `epochs`, `min_epochs` and `min_steps` set the length. With it, they become None.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")
    ALSO_TAKES = ("recipe",)

    epochs: Annotated[int | None, Field(ge=1, le=MAX_EPOCHS)] = None
    min_epochs: Annotated[int | None, Field(ge=1, le=MAX_EPOCHS)] = None
    min_steps: Annotated[int | None, Field(ge=1, le=10**9)] = None
    batch_size: Annotated[int, Field(ge=1, le=10**6)] = 128
    optimizer: Literal["muon", "adamw"] = "muon"
    lr: Annotated[float, Field(ge=1e-12, le=1e6)] = 1e-2
    relative_lr: bool = False
    weight_decay: Annotated[float, Field(ge=0, le=1000)] = 0.05
    warmup: _Share = 0.1
    clip_grad: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    label_smoothing: _Share = 0.1
    drop_path: _Share = 0.0
    sampling: Sampling = "anchored"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    flip: bool = False
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    min_crop_area: Annotated[float, Field(ge=0.001, le=1)] = 1.0
    rand_augment: Annotated[int, Field(ge=0, le=10)] = 0
    mixup: Annotated[float, Field(ge=0, le=100)] = 0.0
    cutmix: Annotated[float, Field(ge=0, le=100)] = 0.0
    erasing: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="wrap")
    @classmethod
    def _on_top_of_named(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """The setting `recipe` names one of `RECIPES`, which the others override."""
        if not isinstance(given, dict | None):
            return validate(given)
        given = dict(given or {})
        if (name := given.pop("recipe", "default")) not in list(RECIPES):
            raise S4Error(f"recipe is {' or '.join(RECIPES)}, not {name!r}")
        recipe = validate(RECIPES[name] | given)
        if recipe.relative_lr and given.get("optimizer") == "muon":
            raise S4Error("relative_lr is for the optimizer adamw: leave one of the two out")
        if recipe.relative_lr or recipe.optimizer == "adamw":
            recipe = validate(_WITH_ADAMW | RECIPES[name] | given)
        if name != "deit":
            return recipe
        epochs = recipe.epochs or recipe.min_epochs or 1
        following: dict[str, Any] = {
            "lr": _DEIT_LR * (recipe.batch_size / _DEIT_LR_BATCH),
            "warmup": min(_DEIT_WARMUP_EPOCHS / epochs, _DEIT_MOST_WARMUP),
        }
        return replace(recipe, **{key: following[key] for key in following.keys() - given})

    def __post_init__(self) -> None:
        for name, default in (("min_epochs", _MIN_EPOCHS), ("min_steps", _MIN_STEPS)):
            object.__setattr__(self, name, None if self.epochs else getattr(self, name) or default)

    def to_dict(self) -> dict[str, Any]:
        """Without what is `UNSTATED`, so that older trainings are found in a store."""
        return {k: value for k, value in asdict(self).items() if (k, value) not in UNSTATED.items()}

    def epochs_on(self, images: int) -> int:
        """How many epochs a training on so many images takes."""
        if self.epochs:
            return self.epochs
        assert self.min_epochs and self.min_steps
        steps_an_epoch = max(images // self.batch_size, 1)
        for_steps = math.ceil(self.min_steps / steps_an_epoch)
        return max(self.min_epochs, min(for_steps, _MOST_EPOCHS_FOR_STEPS))

    def halved(self) -> Self:
        """With half of the schedule, rounded up."""
        lengths = {name: getattr(self, name) for name in _LENGTHS}
        return replace(self, **{name: (n + 1) // 2 for name, n in lengths.items() if n})

    @property
    def augments(self) -> bool:
        moves = self.flip or self.shift or self.crops
        return bool(moves or self.rand_augment or self.erasing or self.mixes)

    @property
    def crops(self) -> bool:
        return self.min_crop_area < 1

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


def make_recipe(name: str, overrides: dict[str, Any]) -> Recipe:
    return validated(Recipe, {"recipe": name} | overrides, "train")
