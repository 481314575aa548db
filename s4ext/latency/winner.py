"""Times a search's best subnets for real, until one meets the limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.latency.stopwatch import latencies, loaded, running
from s4ext.latency.table import LatencyTable
from s4ext.space import Subnet
from s4ext.times import share_in

_MOST_TRIES = 5


def first_within(
    table: LatencyTable, limit: str, family: Family, whole: Subnet, ranked: Sequence[Subnet]
) -> tuple[Subnet, dict[str, Any]]:
    """The best subnet whose exported model meets the limit, of up to five that are timed.

    After a miss, it passes over those that the same error would also put over the limit.

    Args:
        table: gives the target. If that is not at hand, nothing is timed and the first wins.
        limit: such as "20ms" or "50%".
        family: that of the subnets.
        whole: what a share is of. It is then timed in turns with each subnet.
        ranked: the subnets, best first.

    Returns:
        The subnet or, if all missed, the closest; and a record in microseconds. That has the
        "target", the "limit", the "predicted" and "measured" times, both of those for the "whole",
        whether the limit was "met", and the subnets that "missed". What was not timed is None.

    Raises:
        S4Error: if there is no subnet, or the table does not cover one.
    """
    if not len(ranked):
        raise S4Error("there is no subnet to time")
    most, share = table.limit(limit, family, whole), share_in(limit)
    left = dict(zip(ranked, table.predict(family, ranked).tolist(), strict=True))
    whole_predicted = int(table.predict(family, whole))

    def record(subnet: Subnet, measured: int | None, of_whole: int | None = None) -> dict[str, Any]:
        allowed = max(int(share * of_whole), 1) if share and of_whole else most
        return {
            "limit": allowed,
            "predicted": left.pop(subnet),
            "measured": measured,
            "whole": {"predicted": whole_predicted, "measured": of_whole},
            "met": None if measured is None else measured <= allowed,
        }

    def excess(own: dict[str, Any]) -> float:
        return float((own["measured"] or 0) / own["limit"])

    subnet, tried = ranked[0], {}
    if not table.is_at_hand:
        tried[subnet] = record(subnet, None)
    else:
        with running(table.target) as (_, runtime):
            beside = [loaded(runtime, family, whole)] if share else []
            for _try in range(_MOST_TRIES):
                own = record(subnet, *latencies([loaded(runtime, family, subnet), *beside]))
                tried[subnet] = own
                faster = [each for each, time in left.items() if time < own["predicted"]]
                if own["met"] or not faster:
                    break
                likely = (each for each in faster if left[each] * excess(own) <= own["predicted"])
                subnet = next(likely, None) or min(faster, key=left.__getitem__)
    winner = min(tried, key=lambda each: excess(tried[each]))
    missed = [
        {"subnet": each.to_dict()} | {key: own[key] for key in ("predicted", "measured", "limit")}
        for each, own in tried.items()
        if each != winner
    ]
    target = asdict(table.target) | {"machine": table.machine}
    return winner, {"target": target, **tried[winner], "missed": missed}
