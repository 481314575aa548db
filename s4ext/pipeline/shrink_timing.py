"""A shrink under a limit on time: what the table predicts of its models, and what they take."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from s4ext.latency import LatencyTable, measure
from s4ext.pipeline.files import Record
from s4ext.pipeline.latency import STAGE
from s4ext.pipeline.store import Store
from s4ext.space import SearchSpace, Subnet

_TASK = "Time other sizes"


def with_times(
    store: Store, table: LatencyTable, space: SearchSpace, outcome: Record, timed: Record
) -> Record:
    """The fields of result.json, with a `latency` and a `measured_latency` for each model.

    `timed` is the record of `timed_winner`. Of the others, only the original and the curve are
    timed, since each takes an export.
    """
    known = {Subnet.from_dict(each["subnet"]): each["measured"] for each in timed["missed"]}
    known[Subnet.from_dict(outcome["best"]["subnet"])] = timed["measured"]
    known[space.largest] = timed["whole"]["measured"]
    if timed["measured"] is not None:
        wanted = [space.largest, *(Subnet.from_dict(each["subnet"]) for each in outcome["curve"])]
        untimed = [each for each in dict.fromkeys(wanted) if not known.get(each)]
        known |= zip(untimed, _measured(store, table, space, untimed), strict=True)

    def completed(model: Record) -> Record:
        subnet = Subnet.from_dict(space.largest.to_dict() | model["subnet"])
        predicted = int(table.predict(space.family, subnet))
        return model | {"latency": predicted, "measured_latency": known.get(subnet)}

    lists = {name: list(map(completed, outcome[name])) for name in ("comparison", "curve")}
    return outcome | lists | {"best": completed(outcome["best"]), "latency": timed}


def _measured(
    store: Store, table: LatencyTable, space: SearchSpace, subnets: Sequence[Subnet]
) -> list[int | None]:
    def compute(_: object) -> Record:
        store.progress.advance(_TASK)
        time = partial(measure, space.family, subnets, table.target)
        return {"times": store.ranks.from_first(time)}

    # The run may have moved to another machine since its winner was timed.
    is_at_hand: bool = store.ranks.from_first(lambda: table.is_at_hand)
    if not (subnets and is_at_hand):
        return [None] * len(subnets)
    inputs = {"table": table.digest, "family": space.family.to_dict()}
    with store.clock.stage(STAGE):
        own = inputs | {"subnets": [subnet.to_dict() for subnet in subnets]}
        return list(store.stage("times", own, compute, _TASK).record["times"])
