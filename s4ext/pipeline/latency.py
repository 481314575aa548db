"""The stages of a latency budget: the table of times, and the timing of the winner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from s4ext.config.schema import CommonConfig, TargetConfig
from s4ext.devices import machine_of
from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.latency import LatencyTable, first_within, profile
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import stated_options
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.store import Store
from s4ext.space import Budget, SearchSpace, Subnet

STAGE = "latency"
PROFILING, TIMING = "Time the steps", "Time the winner"


def given_table(config: TargetConfig, space: SearchSpace, moves: int = 0) -> LatencyTable | None:
    """The file's table, if it covers the space; or None, if this machine can make one."""
    if config.table is None:
        config.build().resolved()
        return None
    table, wanted = LatencyTable.load(config.table), asdict(config.build())
    for name in config.model_dump(exclude={"table"}, exclude_none=True):
        if (own := getattr(table.target, name)) != wanted[name]:
            raise S4Error(
                f"{config.table} was timed with {name} {own}, not {wanted[name]}: leave that "
                "setting out, or profile again with it"
            )
    table.check(space, moves)
    return table


def new_table(
    config: TargetConfig, space: SearchSpace, progress: Progress, moves: int = 0
) -> LatencyTable:
    return profile(space, config.build(), moves=moves, on_step=partial(progress.advance, PROFILING))


def stored_table(
    store: Store, config: TargetConfig, space: SearchSpace, moves: int = 0
) -> LatencyTable:
    """The file's, or else one that is made once. A run keeps it, even on another machine."""
    table = store.ranks.from_first(partial(given_table, config, space, moves))
    return table or _made_once(store, config, space, moves, None)


def own_table(store: Store, config: TargetConfig, space: SearchSpace) -> LatencyTable:
    """This machine's, whichever others have used the store."""
    target = store.ranks.from_first(config.build().resolved)
    machine = store.ranks.from_first(partial(machine_of, target.device))
    return _made_once(store, TargetConfig(**asdict(target)), space, 0, machine)


def _made_once(
    store: Store, config: TargetConfig, space: SearchSpace, moves: int, machine: str | None
) -> LatencyTable:
    def compute(_: object) -> Record:
        make = partial(new_table, config, space, store.progress, moves)
        return store.ranks.from_first(make).to_dict()

    inputs = {"family": stated_options(space.family), "space": space.to_dict(), "moves": moves}
    inputs |= {"target": config.build().stated(), "machine": machine}
    with store.clock.stage(STAGE):
        return LatencyTable(store.stage("latency", inputs, compute, PROFILING).record)


def budget_here(
    config: CommonConfig, space: SearchSpace, progress: Progress, moves: int = 0
) -> Budget:
    """The config's budget, for a command with no store. A table is made if one is needed."""
    if not config.budget.timed:
        return config.budget.build()
    table = given_table(config.target, space, moves)
    return config.budget.with_table(
        table or new_table(config.target, space, progress, moves), space
    )


def ranked_subnets(search: Record) -> list[Subnet]:
    """Those of a `SearchResult` as JSON, best first."""
    ranked = sorted(search["history"], key=lambda own: (-own["score"], own["params"], own["macs"]))
    return [Subnet.from_dict(own["subnet"]) for own in ranked]


def candidate_of(search: Record, subnet: Subnet) -> Record:
    return next(own for own in search["history"] if Subnet.from_dict(own["subnet"]) == subnet)


def timed_winner(
    store: Store,
    budget: Budget,
    limit: str,
    family: Family,
    whole: Subnet,
    ranked: Sequence[Subnet],
) -> tuple[Subnet, Record]:
    """As `first_within`. It is timed once, so that a resumed run keeps its winner."""
    table = budget.latency_table
    assert isinstance(table, LatencyTable)

    def compute(_: object) -> Record:
        store.progress.advance(TIMING)
        time = partial(first_within, table, limit, family, whole, ranked)
        subnet, record = store.ranks.from_first(time)
        return {"subnet": subnet.to_dict(), "latency": record}

    inputs = {"table": table.digest, "limit": limit, "family": stated_options(family)}
    subnets = [subnet.to_dict() for subnet in (whole, *ranked)]
    with store.clock.stage(STAGE):
        found = store.stage("timing", inputs | {"subnets": subnets}, compute, TIMING).record
    return Subnet.from_dict(found["subnet"]), found["latency"]
