"""What one would do without a search. Both are subnets of the supernet, so both can be finished."""

from __future__ import annotations

from collections.abc import Iterable

from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.steps.units import Skipped
from s4ext.supernet import Model, Supernet

_SHARES = [step / 256 for step in range(256, -1, -1)]


def first_blocks(space: SearchSpace, budget: Budget) -> Subnet | None:
    """As many whole blocks as fit, if even one does. The branches of the rest are skipped."""
    whole = space.largest.to_dict()
    lists = {name: own for name, own in whole.items() if isinstance(own, list)}
    blocks = len(lists["num_heads"])
    subnets = (
        Subnet(**whole | {name: own[:n] + [0] * (blocks - n) for name, own in lists.items()})
        for n in range(blocks, 0, -1)
    )
    return next((each for each in subnets if budget.allows(space.family, each)), None)


def truncated(supernet: Supernet, subnet: Subnet) -> Model:
    """The subnet's model, in which a skipped branch adds nothing, not even its mean."""
    model = supernet.extract(subnet)
    for step in model.steps(subnet):
        if isinstance(step, Skipped):
            model.state_dict()[f"{step.writer}.bias"].zero_()
    return model


def even_cuts(space: SearchSpace, budget: Budget, widths: Iterable[int]) -> list[Subnet]:
    """For each width that allows one: the largest equal share of every branch that fits."""
    whole, choices = space.largest.to_dict(), space.choices

    def cut(width: int, **shares: float) -> Subnet:
        lists = {
            name: [min(own, key=lambda v: abs(v - share * own[-1])) for own in choices[name]]
            for name, share in shares.items()
        }
        return Subnet(**whole | lists | {"embed_dim": width})

    def largest(width: int, heads: float | None) -> tuple[float, Subnet] | None:
        for share in _SHARES:
            subnet = cut(width, num_heads=share if heads is None else heads, mlp_channels=share)
            if budget.allows(space.family, subnet):
                return share, subnet
        return None

    # Heads are coarse, so the channels then take up what those leave.
    even = {width: found[0] for width in widths if (found := largest(width, None))}
    return [found[1] for width, heads in even.items() if (found := largest(width, heads))]
