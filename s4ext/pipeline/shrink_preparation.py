"""Reads the model and the images of a shrink, and refuses what would fail later on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from s4ext.data import Data
from s4ext.data.load import class_names_in, decode_data
from s4ext.data.target import Target
from s4ext.errors import BudgetError, S4Error
from s4ext.families.family import nearest_multiples
from s4ext.latency import LatencyTable
from s4ext.pipeline.preparation import pretrained_digest
from s4ext.pipeline.progress import Progress
from s4ext.pretrained.pretrained import Pretrained
from s4ext.refitting import least_images
from s4ext.refitting.supernet import whole_space
from s4ext.seeding import seeded
from s4ext.shrinking.settings import ShrinkConfig
from s4ext.shrinking.tokens import SIZE, token_choices
from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.supernet import Model
from s4ext.times import time_text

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
    weights: SearchSpace
    """The supernet's space."""
    tokens: dict[str, list[Any]]
    """The choices by which that is extended. Empty if the budget limits only parameters."""

    @cached_property
    def space(self) -> SearchSpace:
        return self.weights.extended(**self.tokens)


def open_original(config: ShrinkConfig, model: Any, source: Any) -> tuple[Model, Task]:
    """The original at the image size, with a row for each class. It decodes no image."""
    pretrained = _opened(model, config.architecture, size := config.image_size)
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
    weights, limits = whole_space(original), config.budget
    wanted = bool(limits.macs or limits.latency)
    tokens = token_choices(weights, wanted and not size, wanted and config.search.merging)
    digest, budget = pretrained_digest(pretrained), limits.on(original)
    task = Task(digest, budget, bool(names), new, known, weights, tokens)
    if not limits.latency:
        _check_lowers(task, original)
    _check_within_reach(task, original)
    return original, task


def with_latency(task: Task, original: Model, limit: str, table: LatencyTable) -> Task:
    """With `limit`, a time or a share of the original's, added to its budget."""
    space = task.space
    most = table.limit(limit, space.family, space.largest)
    task = replace(task, budget=Budget(**task.budget.to_dict(), latency=most, latency_table=table))
    _check_lowers(task, original)
    _check_within_reach(task, original)
    return task


def timed_space(
    model: Any, architecture: str | None = None, image_size: int | None = None
) -> SearchSpace:
    """All that a shrink of this model may search under a latency, but for the number of classes."""
    with seeded(0):
        weights = whole_space(_opened(model, architecture, image_size).model(image_size))
    return weights.extended(**token_choices(weights, not image_size, True))


def _opened(model: Any, architecture: str | None, size: int | None) -> Pretrained:
    pretrained = Pretrained(model, architecture)
    patch = getattr(pretrained.family(num_classes=1), "patch_size", 1)
    if size and size % patch:
        raise S4Error(
            f"the model's patches of {patch} px do not divide an image size of {size}: pass "
            f"--image-size {nearest_multiples(size, patch)}"
        )
    return pretrained


def _amount(cost: str, size: int) -> str:
    return time_text(size) if cost == "latency" else f"{size:,} {cost}"


def _of_original(task: Task, original: Model, cost: str) -> int:
    if cost == "latency":
        # The table has the supernet's steps, and a backbone's own last one is not among them.
        return int(task.budget.count(task.space.family, task.space.largest, cost))
    return int(task.budget.count(original.family, original.subnet, cost))


def _check_lowers(task: Task, original: Model) -> None:
    whole = {cost: _of_original(task, original, cost) for cost in task.budget.limits}
    if all(whole[cost] <= most for cost, (_, most) in task.budget.limits.items()):
        sizes = " and ".join(_amount(cost, size) for cost, size in whole.items())
        raise BudgetError(
            f"the original has {sizes} at {original.family.image_size} px, and so meets the budget "
            f"already: lower it, as in --{next(iter(whole))} 50%"
        )


def _check_within_reach(task: Task, original: Model) -> None:
    budget, space = task.budget, task.space
    size = task.tokens.get(SIZE, [original.family.image_size])[0]
    # With every block skipped, a merge would cost something and save nothing.
    values = space.largest.to_dict() | task.weights.smallest.to_dict()
    least = Subnet(**values | ({SIZE: size} if SIZE in values else {}))
    for cost, (_, most) in budget.limits.items():
        if (own := int(budget.count(space.family, least, cost))) > most:
            whole = _of_original(task, original, cost)
            raise BudgetError(
                f"nothing fits in {_amount(cost, most)}: with every block skipped, the model has "
                f"{_amount(cost, own)} at {size} px, or {own / whole:.1%}. Raise --{cost}, or "
                "start from a smaller model"
            )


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
