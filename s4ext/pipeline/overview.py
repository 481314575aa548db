"""What can be said of a space and a budget without training."""

from __future__ import annotations

from typing import Any

from s4ext.search.direction import RuleOut, ruled_out_moves
from s4ext.search.records import listed_choices, listed_reasons, named
from s4ext.space import Budget, SearchSpace, Subnet, count
from s4ext.space.budget import RULES

FORMAT = 1


def overview(space: SearchSpace, budget: Budget, rule_out: RuleOut) -> dict[str, Any]:
    def size(subnet: Subnet) -> dict[str, int]:
        return {what: int(count(space.family, subnet, what)) for what in ("params", "macs")}

    reasons = ruled_out_moves(space, rule_out)
    legal = [
        {
            "direction": named(space, direction),
            "center": size(neighbor.center),
            "share_within": neighbor.share_within(budget),
        }
        for direction, neighbor in space.neighbors(budget).items()
        if direction not in reasons
    ]
    return {
        "format": FORMAT,
        "family": space.family.to_dict(),
        "space": listed_choices(space),
        "steps": space.steps,
        "subnets": space.num_subnets,
        "sizes": {rule: size(getattr(space, rule)) for rule in RULES},
        "budget": budget.to_dict(),
        "rule": budget.rule,
        "legal": space.is_legal(budget),
        "share_within": space.share_within(budget),
        "neighbors": sorted(legal, key=lambda each: each["center"]["params"], reverse=True),
        "blocked": len(space.neighbors()) - len(legal) - len(reasons),
        "ruled_out": listed_reasons(space, reasons),
    }
