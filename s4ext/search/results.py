"""What the evolutionary search found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from s4ext.search.pareto import pareto_front
from s4ext.space import Subnet, Subnets


@dataclass(frozen=True)
class Candidate:
    """A subnet with its full score.

    Attributes:
        subnet: its architecture.
        score: on all images. Higher is better.
        params: its parameters.
        macs: its multiply-adds for one image.
        generation: the index of the round that scored it.
        other_costs: any other costs that the budget limits, by name.
    """

    subnet: Subnet
    score: float
    params: int
    macs: int
    generation: int
    other_costs: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def rank(self) -> tuple[float, int, int]:
        """Lower is better."""
        return -self.score, self.params, self.macs

    def to_dict(self) -> dict[str, Any]:
        fields = {**vars(self), "subnet": self.subnet.to_dict(), **self.other_costs}
        del fields["other_costs"]
        return fields


@dataclass(frozen=True)
class Generation:
    """One round of the search.

    Attributes:
        index: counts from 0.
        best: the best so far.
        scored: the candidates of this round that have a full score.
        dropped: those with no score: racing or a screen stopped them, or `tell` was given None.
        subnet_images: the work done: images run, summed over subnets. None for a plain function.
    """

    index: int
    best: Candidate
    scored: tuple[Candidate, ...] = field(repr=False)
    dropped: Subnets = field(repr=False)
    subnet_images: int | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "best_score": self.best.score,
            "scored": len(self.scored),
            "dropped": len(self.dropped),
            "subnet_images": self.subnet_images,
        }


@dataclass(frozen=True, repr=False)
class SearchResult:
    """What `evolve` or an `Evolution` found. Every score in it is a full one.

    Attributes:
        generations: the rounds, in order.
        exhaustive: whether the space was small enough to score every subnet that fits.
        screened: whether a rough score chose the finalists, which alone got a full one.
    """

    generations: tuple[Generation, ...]
    exhaustive: bool
    screened: bool = False

    @property
    def winner(self) -> Candidate:
        """The highest score. A tie goes to fewer parameters."""
        return self.generations[-1].best

    @property
    def best(self) -> Subnet:
        return self.winner.subnet

    @property
    def score(self) -> float:
        return self.winner.score

    @property
    def subnet_images(self) -> int:
        """The work of all generations. A plain function's counts as 0."""
        return sum(generation.subnet_images or 0 for generation in self.generations)

    @property
    def history(self) -> tuple[Candidate, ...]:
        """All candidates that were scored in full, in order."""
        return tuple(candidate for each in self.generations for candidate in each.scored)

    @property
    def pareto(self) -> tuple[Candidate, ...]:
        """Those of `history` that outscore all with no more parameters, smallest first."""
        by_size = sorted(self.history, key=lambda c: (c.params, c.rank))
        return tuple(pareto_front(by_size, lambda candidate: candidate.score))

    def to_dict(self) -> dict[str, Any]:
        return {
            "best": self.winner.to_dict(),
            "exhaustive": self.exhaustive,
            **({"screened": True} if self.screened else {}),
            "generations": [generation.to_dict() for generation in self.generations],
            "pareto": [candidate.to_dict() for candidate in self.pareto],
            "history": [candidate.to_dict() for candidate in self.history],
        }

    def __repr__(self) -> str:
        return f"SearchResult(best={self.best}, score={self.score}, params={self.winner.params:_})"
