"""The times of a space's steps on one target, and their file."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from s4ext.devices import machine_of
from s4ext.errors import NotTimedError, S4Error, check_format
from s4ext.families import Family
from s4ext.latency.coverage import distinct_steps, widened
from s4ext.latency.interpolation import Interpolation
from s4ext.latency.kinds import WORK, Described, anonymous, described
from s4ext.latency.target import Target
from s4ext.space import SearchSpace, Subnet, count
from s4ext.space.costs import StepTimes
from s4ext.steps.step import Step
from s4ext.times import latency_limit, parse_time, share_in
from s4ext.writing import replacing

FORMATS = {"fp32": 1, "int8": 2}
"""A release that knows no int8 refuses such a table, and still reads the others."""
KIND: Literal["s4ext-latency"] = "s4ext-latency"

_MOST_GAPS = 6
_MOST_BYTES = 1 << 24
_FIX = "Run 's4ext profile' on the target, with the same config or model and the same data"

_Amount = Annotated[int | float, Field(ge=0, le=2**61)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Kind(_Part):
    sizes: tuple[str, ...] = Field(min_length=len(WORK))
    timed: list[list[_Amount]] = Field(min_length=1)
    """For each step: its sizes, and then its microseconds."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(row) != len(self.sizes) + 1 for row in self.timed):
            raise ValueError("a row needs each size, and a time")
        return self


class _Contents(_Part):
    kind: Literal["s4ext-latency"]
    format: int
    target: Target
    machine: str
    backbone: str | None
    unit: int = Field(ge=1)
    """Each step's microseconds are rounded to a multiple, so that subnets have few totals."""
    calibration: list[dict[Literal["predicted", "measured"], _Amount]]
    steps: dict[str, _Kind]

    @field_validator("target", mode="before")
    @classmethod
    def _is_complete(cls, target: Any) -> Any:
        """A default would pass for what was timed."""
        if not isinstance(target, dict) or not all(map(target.get, Target().stated())):
            raise ValueError("a target needs all its settings")
        return target

    @field_validator("target")
    @classmethod
    def _has_its_type(cls, target: Target, known: ValidationInfo) -> Target:
        if known.data.get("format") != FORMATS[target.dtype]:
            raise ValueError("the format is that of another dtype")
        return target


class LatencyTable(StepTimes):
    """Predicts the latency of subnets on one target. `profile` and `load` make one.

    Args:
        contents: what `to_dict` gave.
        name: what errors call it.

    Attributes:
        target: what it was timed on.
        machine: the hardware that ran the target.

    Raises:
        S4Error: if the contents are no table, or are from a newer release.

    Example:
        >>> table = profile(space)
        >>> budget = Budget(latency="20ms", latency_table=table)
    """

    def __init__(self, contents: Mapping[str, Any], name: str = "the latency table") -> None:
        if not isinstance(contents, Mapping) or contents.get("kind") != KIND:
            raise S4Error(f"{name} is no latency table: 's4ext profile' writes one")
        if isinstance(contents.get("format"), int):
            check_format(name, contents["format"], max(FORMATS.values()))
        try:
            self._contents = _Contents.model_validate(contents)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise S4Error(f"{name} is damaged at {where}: run 's4ext profile' again") from None
        self.target, self.machine, self._name = self._contents.target, self._contents.machine, name
        self._kinds = {}
        for kind, own in self._contents.steps.items():
            rows = np.array(own.timed, float)
            self._kinds[kind, own.sizes] = Interpolation(rows[:, :-1], rows[:, -1])
        self._known: dict[Hashable, int] = {}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> LatencyTable:
        """The table in the file at `path`. Raises `S4Error` if there is none, or it is damaged."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise S4Error(f"there is no file {path}: 's4ext profile' writes a latency table")
        try:
            contents = json.loads(path.read_bytes()) if path.stat().st_size < _MOST_BYTES else {}
        except (ValueError, RecursionError):
            raise S4Error(f"{path} is not whole JSON: 's4ext profile' writes a table") from None
        return cls(contents, str(path))

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as JSON to the file at `path`, whole or not at all."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as unfinished:
            unfinished.write_text(json.dumps(self.to_dict()) + "\n", encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. "calibration" has the predicted and measured times of a few models."""
        return self._contents.model_dump(mode="json") | {"target": self.target.stated()}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()

    @property
    def is_at_hand(self) -> bool:
        """Whether this machine has the table's hardware and runtime, and so can time a model."""
        try:
            return machine_of(self.target.resolved().device) == self.machine
        except S4Error:
            return False

    def predict(self, family: Family, subnets: Subnet | Sequence[Subnet]) -> NDArray[np.int64]:
        """The microseconds of one of the family's `subnets`, or of each.

        Raises:
            S4Error: if the table does not cover them.
        """
        return count(family, subnets, self)

    def limit(self, limit: str, family: Family, whole: Subnet) -> int:
        """The microseconds in a `limit` such as "20ms", or "50%" of the family's subnet `whole`."""
        if (share := share_in(latency_limit(limit))) is None:
            return parse_time(limit)
        return max(math.floor(share * int(self.predict(family, whole))), 1)

    def microseconds(self, step: Step) -> int:
        if (known := self._known.get(key := anonymous(step))) is None:
            own, unit = described(step), self._contents.unit
            self._refuse_gaps([own], "a subnet")
            known = round(self._kinds[own.kind, own.names](own.sizes) / unit) * unit
            self._known[key] = known
        return known

    def check(self, space: SearchSpace, moves: int = 0) -> None:
        """Refuse a space that it does not cover: nothing is extrapolated.

        Args:
            space: every step of its subnets must lie between steps that were timed.
            moves: the same holds for the spaces that are up to so many moves away.

        Raises:
            S4Error: with the kinds and sizes of step that are missing.
        """
        wide = widened(space, moves)
        if (backbone := backbone_of(space.family)) != self._contents.backbone:
            timed = self._contents.backbone or "no backbone"
            raise NotTimedError(f"{self._name} is for {timed}, not {backbone or 'none'}. {_FIX}")
        self._refuse_gaps(list(map(described, distinct_steps(space))), "this space")
        if moves:
            steps = list(map(described, distinct_steps(wide)))
            self._refuse_gaps(steps, "the spaces that the exploration can move to")

    def _refuse_gaps(self, steps: Sequence[Described], what: str) -> None:
        wanted: dict[tuple[str, tuple[str, ...]], list[tuple[float, ...]]] = {}
        for step in steps:
            wanted.setdefault((step.kind, step.names), []).append(step.sizes)
        gaps = [self._gap(*key, np.array(sizes, float)) for key, sizes in wanted.items()]
        if gaps := list(dict.fromkeys(filter(None, gaps))):
            more = [f"and {len(gaps) - _MOST_GAPS} more"] * (len(gaps) > _MOST_GAPS)
            listed = "; ".join(gaps[:_MOST_GAPS] + more)
            raise NotTimedError(f"{self._name} does not cover {what}. It lacks {listed}. {_FIX}")

    def _gap(self, kind: str, names: tuple[str, ...], sizes: NDArray[np.float64]) -> str:
        if (timed := self._kinds.get((kind, names))) is None:
            return f"every {kind}"
        least, most = sizes.min(0), sizes.max(0)
        for i in np.flatnonzero((least < timed.least) | (most > timed.most))[:1]:
            return (
                f"{kind.partition('(')[0]} with {names[i]} of {_range(least[i], most[i])} (it has "
                f"{_range(timed.least[i], timed.most[i])})"
            )
        return ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LatencyTable) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"LatencyTable({self.target}, machine={self.machine!r})"


def backbone_of(family: Family) -> str | None:
    """A front end is no step. Its folder may lie elsewhere on another machine."""
    backbone = getattr(family, "backbone", None)
    return None if backbone is None else Path(str(backbone)).name


def _range(least: float, most: float) -> str:
    return " to ".join(f"{each:,.12g}" for each in sorted({least, most}))
