"""The settings of one training job."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from s4ext.errors import S4Error, did_you_mean

MAX_EPOCHS = 1_000_000

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "deit": {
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

_CHOICES = {
    "sampling": ("single", "sandwich"),
    "precision": ("auto", "fp32", "bf16"),
    "flip": (False, True),
}
_RANGES = {
    "epochs": (1, MAX_EPOCHS),
    "min_epochs": (1, MAX_EPOCHS),
    "min_steps": (1, 1_000_000_000),
    "batch_size": (1, 1_000_000),
    "lr": (1e-12, 1e6),
    "weight_decay": (0, 1000),
    "warmup": (0, 0.9),
    "clip_grad": (0, 1e6),
    "label_smoothing": (0, 0.9),
    "drop_path": (0, 0.9),
    "shift": (0, 0.5),
    "min_crop_area": (0.001, 1),
    "rand_augment": (0, 10),
    "mixup": (0, 100),
    "cutmix": (0, 100),
    "erasing": (0, 1),
}
_LENGTHS = ("epochs", "min_epochs", "min_steps")
_WHOLE = (*_LENGTHS, "batch_size", "rand_augment")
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

    epochs: int | None = None
    min_epochs: int | None = None
    min_steps: int | None = None
    batch_size: int = 128
    lr: float = 2e-3
    weight_decay: float = 0.05
    warmup: float = 0.1
    clip_grad: float = 1.0
    label_smoothing: float = 0.1
    drop_path: float = 0.0
    sampling: str = "single"
    precision: str = "auto"
    flip: bool = False
    shift: float = 0.0
    min_crop_area: float = 1.0
    rand_augment: int = 0
    mixup: float = 0.0
    cutmix: float = 0.0
    erasing: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise S4Error(f"{name} is {' or '.join(map(str, choices))}, not {value!r}")
        for name, (low, high) in _RANGES.items():
            value, is_whole = getattr(self, name), name in _WHOLE
            if value is None and name in _LENGTHS:
                continue
            if not _is_valid(name, value):
                kind = "a whole number" if is_whole else "a number"
                raise S4Error(f"{name} must be {kind} from {low:g} to {high:g}, not {value!r}")
            object.__setattr__(self, name, int(value) if is_whole else float(value))
        for name, default in (("min_epochs", _MIN_EPOCHS), ("min_steps", _MIN_STEPS)):
            object.__setattr__(self, name, None if self.epochs else getattr(self, name) or default)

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


def recipe_settings(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """A named recipe's settings with the overrides on top."""
    if not isinstance(name, str) or name not in RECIPES:
        raise S4Error(f"recipe is {' or '.join(RECIPES)}, not {name!r}")
    settings = RECIPES[name] | overrides
    return _deits_rate_and_warmup(settings) | settings if name == "deit" else settings


def _deits_rate_and_warmup(settings: dict[str, Any]) -> dict[str, float]:
    batch, epochs = settings["batch_size"], settings.get("epochs") or settings["min_epochs"]
    # Any other values are for `Recipe` to refuse, under their own names.
    if not (_is_valid("batch_size", batch) and _is_valid("epochs", epochs)):
        return {}
    return {
        "lr": _DEIT_LR * (batch / _DEIT_LR_BATCH),
        "warmup": min(_DEIT_WARMUP_EPOCHS / epochs, _DEIT_MOST_WARMUP),
    }


def _is_valid(name: str, value: Any) -> bool:
    low, high = _RANGES[name]
    is_number = isinstance(value, Integral if name in _WHOLE else Real) and type(value) is not bool
    return is_number and low <= value <= high


def make_recipe(name: str, overrides: dict[str, Any]) -> Recipe:
    known = [field.name for field in fields(Recipe)]
    for key in overrides.keys() - known:
        raise S4Error(f"{key} is not a training setting: {did_you_mean(key, known)}")
    return Recipe(**recipe_settings(name, overrides))
