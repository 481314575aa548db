"""`s4ext run`: all the stages in order, in a folder."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import s4ext
from s4ext.config.schema import Config
from s4ext.data.statistics import data_digest
from s4ext.errors import S4Error
from s4ext.pipeline import files, latency
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import claimed
from s4ext.pipeline.migration import format_1_header, migrate, store_seen, with_former_defaults
from s4ext.pipeline.preparation import Setup, check_batches, set_up
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.stages import Stages
from s4ext.ranks import ALONE, Ranks
from s4ext.validation import validated


def run_job(
    settings: Record, out: Path, progress: Progress, ranks: Ranks = ALONE, source: Any = None
) -> Record:
    """Do whatever `out` does not hold yet, and return the contents of its result.json.

    `source` is data that a config cannot name, such as a `Dataset`. A model at chance is kept
    like any other, and the result's "failure" says so.
    """
    format_1 = ranks.from_first(partial(format_1_header, out))
    header = ranks.from_first(partial(files.read_header, out / files.JOURNAL))
    with ranks.together():
        config = validated(Config, with_former_defaults(settings, header, format_1))
        setup = set_up(config, ranks=ranks, format_1=format_1, data=source)
        setup.check_supernet()
    with claimed(out, "run", setup.resolved(), progress, ranks) as folder:
        with folder.clock.stage("load_data"):
            begun = ranks.from_first(partial(files.read_header, out / files.JOURNAL))
            with ranks.together():
                data, weights = setup.load(progress, format_1), setup.borrowed_weights(begun)
                recipes = {"train": config.train, "retrain": config.retrain}
                check_batches(setup.space, setup.device, len(data.train), recipes, ranks)
                if format_1 and data_digest(data) != format_1["data"]:
                    raise S4Error(
                        f"{out} began in format 1, which keeps it to the same images, size and "
                        "seed: undo the change to those, or pass another --out"
                    )
            if format_1 and data.train.seen:
                ranks.from_first(partial(store_seen, out, format_1["data"], data.train.seen))
            ranks.from_first(partial(migrate, out))
            table = setup.latency_table and setup.latency_table.digest
            about = {"dimensions": _scopes(setup), "latency_table": table}
            folder.begin(data, weights, setup.device, setup.dtype, **about)
        if result := folder.result():
            return result
        with Stages(setup, data, folder) as stages:
            return folder.finish(_result(stages))


def _result(stages: Stages) -> Record:
    """Explore, search, retrain and test. Returns what result.json holds."""
    setup, (exploration, space) = stages.setup, stages.exploration()
    outcome = dict.fromkeys(["best", "failure", "search"])
    if exploration["fits"]:
        outcome = stages.winner(space)
    timing = (latency.STAGE,) if setup.budget.latency_table else ()
    return {
        "format": files.RESULT_FORMAT,
        "version": s4ext.__version__,
        "command": "run",
        **stages.scored_by,
        "budget": setup.budget.to_dict(),
        "metric": setup.config.search.metric,
        "dimensions": _scopes(setup),
        "best": outcome["best"],
        **({"latency": outcome["latency"]} if "latency" in outcome else {}),
        "failure": outcome["failure"],
        "warnings": list(stages.warnings.values()),
        "timings": stages.store.clock.timings(files.STAGES + timing),
        "images": {name: len(split) for name, split in stages.data.splits.items()},
        "class_names": list(stages.data.class_names),
        **exploration,
        "search": outcome["search"],
        "training": [_curves(name, made.record) for name, made in stages.trainings.items()],
    }


def _scopes(setup: Setup) -> dict[str, str]:
    return {name: each.scope for name, each in setup.space.family.declared.items()}


def _curves(name: str, training: Record) -> Record:
    loss = [epoch["loss"] for epoch in training["epochs"]]
    validation = [epoch.get("validation") for epoch in training["epochs"]]
    is_measured = any(accuracy is not None for accuracy in validation)
    return {"weights": name, "loss": loss, "validation": validation if is_measured else None}
