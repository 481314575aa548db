"""Reads the model and the images of a shrink, and refuses what would fail later on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from s4ext.data import Data
from s4ext.data.load import class_names_in, decode_data
from s4ext.data.target import Target
from s4ext.errors import BudgetError, S4Error
from s4ext.families.family import nearest_multiples
from s4ext.pipeline.preparation import pretrained_digest
from s4ext.pipeline.progress import Progress
from s4ext.pretrained.pretrained import Pretrained
from s4ext.refitting import least_images
from s4ext.refitting.supernet import whole_space
from s4ext.seeding import seeded
from s4ext.shrinking.settings import ShrinkConfig
from s4ext.space import Budget, count
from s4ext.supernet import Model

# With fewer images a tenth is too few to search on, so a fifth is held out.
_IMAGES_FOR_A_TENTH = 1280
_LEAST_HELD_OUT = 4


@dataclass(frozen=True)
class Task:
    """What the model and the data's classes decide."""

    digest: str
    budget: Budget
    is_labelled: bool
    new_classes: list[str]
    """Those that the model's head lacks. With any, it gets a head for all the classes."""
    known_classes: list[str]


def open_original(config: ShrinkConfig, model: Any, source: Any) -> tuple[Model, Task]:
    """The original at the image size, with a row for each class. It decodes no image."""
    pretrained, size = Pretrained(model, config.architecture), config.image_size
    patch = getattr(pretrained.family(num_classes=1), "patch_size", 1)
    if size and size % patch:
        raise S4Error(
            f"the model's patches of {patch} px do not divide an image size of {size}: pass "
            f"--image-size {nearest_multiples(size, patch)}"
        )
    names = class_names_in(source) if config.labels else ()
    if len(names) == 1:
        raise S4Error(
            f"the images are all of one class, {names[0]}: add others, or pass --no-labels"
        )
    with seeded(0):
        original = pretrained.model(size, names or None)
    if (channels := original.family.in_chans) not in (1, 3):
        raise S4Error(f"the pretrained model asks for {channels} channels, and images have 1 or 3")
    rows = dict(zip(names, pretrained.known_classes(names) if names else (), strict=True))
    new, known = ([n for n in names if (rows[n] is None) == is_new] for is_new in (True, False))
    budget = _checked_budget(config, original)
    return original, Task(pretrained_digest(pretrained), budget, bool(names), new, known)


def _checked_budget(config: ShrinkConfig, original: Model) -> Budget:
    budget, space = config.budget.on(original), whole_space(original)
    at = f"at {original.family.image_size} px"
    whole = {cost: int(count(original.family, original.subnet, cost)) for cost in budget.limits}
    if budget.allows(original.family, original.subnet):
        sizes = " and ".join(f"{size:,} {cost}" for cost, size in whole.items())
        raise BudgetError(
            f"the original has {sizes} {at}, and so meets the budget already: lower it, as in "
            f"--{next(iter(whole))} 50%"
        )
    for cost, (_, most) in budget.limits.items():
        if (least := int(count(space.family, space.smallest, cost))) > most:
            raise BudgetError(
                f"nothing fits in {most:,} {cost}: with every block skipped, the model has "
                f"{least:,} {at}, or {least / whole[cost]:.1%}. Raise --{cost}, or start from a "
                "smaller model"
            )
    return budget


def load_images(original: Model, task: Task, source: Any, seed: int, progress: Progress) -> Data:
    """Data with no training split has its first split divided in place of one."""
    on_progress = partial(progress.advance, "Decode images")
    target = Target.of(original.preprocessing)
    images = decode_data(source, target, None, on_progress, labelled=task.is_labelled)
    (_, first), *others = images.labels.items()
    images = replace(images, labels={"train": first, **dict(others)})
    share = 0.1 if len(first) >= _IMAGES_FOR_A_TENTH else 0.2
    # Only a new head needs to see every class.
    data = images.divided(seed, by_class=bool(task.new_classes), val_share=share)
    needed = {"train": least_images(original), "val": _LEAST_HELD_OUT, "test": 1}
    found = {name: len(data.splits.get(name, ())) for name in needed}
    if any(found[name] < least for name, least in needed.items()):
        raise S4Error(
            "too few images: there are {train:,} for the statistics, {val:,} to validate and "
            "{test:,} to test, ".format(**found)
            + "and this model needs {train:,}, {val:,} and {test:,}. Add images".format(**needed)
            + (", with several of each class" if task.new_classes else "")
            + ": a few hundred do much better"
        )
    return data
