"""The settings of a shrink. docs/shrink.md describes each."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from s4ext.config.schema import FORMAT, EvaluateConfig, Section, TargetConfig
from s4ext.errors import BudgetError
from s4ext.search.evolution import MAX_POPULATION
from s4ext.space import Budget, count, parse_size
from s4ext.space.values import shown
from s4ext.supernet import Model
from s4ext.times import latency_limit
from s4ext.training.recipe import MAX_EPOCHS

_PERCENT = re.compile(r"\s*(\d{1,9}\.?\d{0,9})\s*%\s*", re.ASCII)


def _limit(given: Any) -> int | str:
    """A count, or a share as "50%"."""
    if isinstance(given, str) and (match := _PERCENT.fullmatch(given)):
        return f"{float(match[1]):g}%"
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(given) < 1:
            return f"{100 * float(given):g}%"
    with suppress(BudgetError):
        return parse_size(given)
    raise BudgetError(f"give a size such as 10M, or a share such as 50%, not {shown(given)}")


Limit = Annotated[int | str, BeforeValidator(_limit)]
Count = Annotated[int, Field(ge=1, le=10**7)]
Baseline = Literal["first blocks", "even cut", "fewer weights", "smaller image", "merging"]
BASELINES = get_args(Baseline)


class Limits(Section):
    params: Limit | None = None
    macs: Limit | None = None
    latency: Annotated[str, BeforeValidator(latency_limit)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.params, self.macs, self.latency) == (None, None, None):
            raise BudgetError(
                "give --params or --macs, as a size such as 10M or a share as 50%, or --latency, "
                "as in 20ms or 50%"
            )
        return self

    def on(self, original: Model) -> Budget:
        """Without the latency, which needs its table."""
        limits = self.model_dump(exclude_none=True, exclude={"latency"})
        for cost, limit in limits.items():
            if isinstance(limit, str):
                whole = int(count(original.family, original.subnet, cost))
                limits[cost] = max(math.floor(whole * Fraction(limit[:-1]) / 100), 1)
        return Budget(**limits)


class Fitting(Section):
    views: Count | None = None
    head_images: Count | None = None


class Moves(Section):
    method: Literal["s4", "s3", "fixed"] = "s4"
    iterations: int = Field(default=3, ge=0, le=1000)
    images: Count | None = None


class Search(Section):
    images: Count | None = None
    temperature: float = Field(default=2, ge=0.01, le=100)
    work: int | None = Field(default=None, ge=0)
    population: int = Field(default=12, ge=2, le=MAX_POPULATION)
    merging: bool = True


class Finish(Section):
    sequence: bool = True
    views: Count | None = None


class ShrinkConfig(Section):
    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    model: str | None = Field(default=None, min_length=1)
    architecture: str | None = Field(default=None, min_length=1)
    data: str | None = Field(default=None, min_length=1)
    labels: bool = True
    image_size: int | None = Field(default=None, ge=1, le=4096)
    budget: Limits = Field(default={}, validate_default=True)
    target: TargetConfig = TargetConfig()
    epochs: int | None = Field(default=None, ge=0, le=MAX_EPOCHS)
    seed: int = Field(default=0, ge=0, lt=2**64)
    device: str = "auto"
    fit: Fitting = Fitting()
    explore: Moves = Moves()
    search: Search = Search()
    baselines: tuple[Baseline, ...] | None = None
    finish: Finish = Finish()
    curve: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.25, 0.5, 0.75)
    evaluate: EvaluateConfig = EvaluateConfig()
