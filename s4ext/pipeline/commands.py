"""One stage on its own: `s4ext train`, `s4ext evaluate` and `s4ext search`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from s4ext.config.schema import (
    Config,
    EvaluateConfig,
    ExploreConfig,
    ScoringConfig,
    TargetConfig,
    TrainingConfig,
)
from s4ext.config.subnet_file import read_one_subnet
from s4ext.data import Data
from s4ext.data.splits import SPLITS
from s4ext.data.statistics import data_digest
from s4ext.devices import dtype_name
from s4ext.errors import S4Error
from s4ext.evaluation import ClassAccuracy
from s4ext.latency import first_within
from s4ext.pipeline import files, latency
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import Folder, check_ranks_agree, claimed
from s4ext.pipeline.migration import store_seen
from s4ext.pipeline.preparation import (
    backend_and_dtype,
    check_batches,
    data_source,
    resolved,
    set_up,
)
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import Saved
from s4ext.pipeline.scores import (
    StoredScorer,
    agreed_evaluator,
    figures,
    scoring_inputs,
    split_figures,
    subnet_figures,
)
from s4ext.pipeline.store import Store
from s4ext.pipeline.training import FINAL_MODEL, Builder, Training, model_scorer
from s4ext.pipeline.warnings import failure, too_slow
from s4ext.pretrained.heads import with_classes
from s4ext.ranks import Ranks
from s4ext.search.scoring import check_option
from s4ext.seeding import derive_seed, seeded
from s4ext.seen import Seen
from s4ext.space import SearchSpace, Subnet, count
from s4ext.supernet import Model, Supernet

FORMAT = 1


def train_anew(
    config: Config, subnet_file: Path | None, out: Path, progress: Progress, ranks: Ranks
) -> Record:
    """The start space's supernet, as a run's first would be, or one subnet of the family."""
    # Nothing is explored or searched here, so those sections must not stop the training.
    unused = {"explore": ExploreConfig(), "evaluate": EvaluateConfig(backend="torch")}
    unused["target"] = TargetConfig()
    with ranks.together():
        setup = replace(set_up(config.model_copy(update=unused), ("train",), ranks), config=config)
        subnet = read_one_subnet(subnet_file, setup.space.family.steps) if subnet_file else None
        if not subnet:
            setup.check_supernet()
        elif config.retrain.finetune and not setup.pretrained:
            raise S4Error(
                "retrain.finetune needs weights to start from: pass a supernet as --start"
            )
    with claimed(out, _command(subnet), setup.resolved(), progress, ranks) as folder:
        with ranks.together():
            data, weights = setup.load(progress), setup.borrowed_weights()
        builder = Builder(setup, data, folder)

        def build() -> Supernet | Model:
            if subnet and not config.retrain.finetune:
                return builder.model(subnet)
            supernet = builder.supernet(setup.space)
            return supernet.extract(subnet) if subnet else supernet

        return _train(folder, config, build, setup.space, subnet, data, weights, setup.device)


def train_further(
    config: TrainingConfig,
    start: Saved,
    subnet_file: Path | None,
    out: Path,
    progress: Progress,
    ranks: Ranks,
) -> Record:
    """A saved supernet, or one subnet, by default with the weights that it inherits."""
    with ranks.together():
        supernet, source, device = start.supernet, data_source(config), ranks.device(config.device)
        subnet = read_one_subnet(subnet_file, supernet.steps) if subnet_file else None
    with claimed(out, _command(subnet), resolved(config), progress, ranks) as folder:
        with ranks.together():
            data = start.images_to_train(source, config.seed, progress)
        if start.is_autoformers:
            with seeded(derive_seed(config.seed)):
                supernet = with_classes(supernet, data.class_names)
        # From here on its outputs mean these classes, in whatever order later data lists them.
        supernet.class_names = data.class_names

        def build() -> Supernet | Model:
            if subnet and not config.retrain.finetune:
                return Model(supernet.family, subnet, supernet.preprocessing, data.class_names)
            return supernet.extract(subnet) if subnet else supernet

        space, weights = supernet.space, start.sha256
        return _train(folder, config, build, space, subnet, data, weights, device, supernet.seen)


def _command(subnet: Subnet | None) -> str:
    return "train --subnet" if subnet else "train"


def _train(
    folder: Folder,
    config: TrainingConfig,
    build: Callable[[], Supernet | Model],
    space: SearchSpace,
    subnet: Subnet | None,
    data: Data,
    weights: str | None,
    device: torch.device,
    seen_before: Seen | None = None,
) -> Record:
    kind, name = ("subnet", files.MODEL) if subnet else ("supernet", files.SUPERNET)
    recipe, number = (config.retrain, FINAL_MODEL) if subnet else (config.train, 1)
    with folder.ranks.together():
        if not subnet:
            check_batches(space, device, len(data.train), {"train": recipe}, folder.ranks)
    folder.begin(data, weights, device, subnet=subnet and subnet.to_dict())
    header, sizes = folder.header, (subnet or space).to_dict()
    training = Training(header, space.family, sizes, recipe, config.seed, number)
    made = training.run(folder, build, data, device, name, f"Train the {kind}")
    if subnet and (seen := data.train.seen):
        # A model's own file lists no images, and `s4ext evaluate` must leave these out.
        folder.ranks.from_first(
            partial(store_seen, folder.path, header["data"], seen | seen_before)
        )
    folder.publish(made, name)
    outcome = made.record | {"validation": None, "failure": None}
    if subnet and "val" in data.splits:
        model = folder.load(Model, made).to(device)
        scorer = model_scorer(folder, header, model, made.sha256, data, "val", "accuracy")
        found = scorer.by_class([subnet])
        outcome |= {"validation": figures(found), "failure": failure(found)}
    stored = {"format": files.TRAINING_FORMAT, "data": header["data"]}
    folder.finish(stored | outcome, files.TRAINING)
    return {"format": FORMAT, "trained": kind, "folder": str(folder.path)} | outcome


def evaluate_subnets(
    saved: Saved,
    config: ScoringConfig,
    subnets: Sequence[Subnet],
    split: str,
    progress: Progress,
    ranks: Ranks,
) -> Record:
    with (
        _scoring(saved, config, split, progress, ranks) as (in_float, data, _),
        in_float.screen(config.evaluate) as in_int8,
    ):
        progress.advance("Score the subnets")
        # There is nothing to thin out, so whoever asks for int8 here wants its accuracies.
        scorer = in_int8 or in_float
        family, found = saved.supernet.family, scorer.by_class(subnets)
    costs = {name: count(family, subnets, name).tolist() for name in family.costs}
    rows = [
        {"subnet": subnet.to_dict(), **{name: own[i] for name, own in costs.items()}, **accuracies}
        for i, (subnet, accuracies) in enumerate(zip(subnets, subnet_figures(found), strict=True))
    ]
    return _heading(scorer, data, found) | {"subnets": rows}


def search_supernet(
    saved: Saved, config: ScoringConfig, split: str, progress: Progress, ranks: Ranks
) -> Record:
    with ranks.together():
        space, budget = saved.supernet.space, config.budget.build()
        # A budget that nothing meets is refused before the images are decoded.
        space.sample(1, budget=budget)
        limit, timed = config.budget.timed, {}
        if table := latency.given_table(config.target, space) if limit else None:
            space.sample(1, budget=config.budget.with_table(table, space))
    with _scoring(saved, config, split, progress, ranks) as (scorer, data, store):
        if limit:
            table = table or latency.own_table(store, config.target, space)
            budget = config.budget.with_table(table, space)
        search = scorer.search(space, budget, config)
        if limit and table:
            progress.advance(latency.TIMING)
            subnets = space.largest, latency.ranked_subnets(search)
            time = partial(first_within, table, limit, space.family, *subnets)
            subnet, timed["latency"] = ranks.from_first(time)
            search = search | {"best": latency.candidate_of(search, subnet)}
            if reason := too_slow(timed["latency"]):
                progress.warned(reason)
        found = scorer.by_class([Subnet.from_dict(search["best"]["subnet"])])
    settings = {"budget": budget.to_dict(), "metric": scorer.metric}
    best = search["best"] | subnet_figures(found)[0]
    return _heading(scorer, data, found) | settings | search | {"best": best} | timed


@contextmanager
def _scoring(
    saved: Saved, config: ScoringConfig, split: str, progress: Progress, ranks: Ranks
) -> Iterator[tuple[StoredScorer, Data, Store]]:
    """Scores go to the store of the command that trained the supernet, if it has one."""
    with ranks.together():
        check_option("--split", split, SPLITS)
        device = ranks.device(config.device)
        backend, dtype = backend_and_dtype(config.evaluate, device)
        data = saved.images_to_score(data_source(config), split, progress)
        images, header = getattr(data, split), {"data": data_digest(data), "device": device.type}
    check_ranks_agree(ranks, resolved(config), header)
    with TemporaryDirectory() as elsewhere:
        store = Store(saved.store or Path(elsewhere), progress, ranks)
        evaluator = agreed_evaluator(store, saved.supernet.to(device), backend, dtype, images)
        inputs = scoring_inputs(header, saved.sha256, split, backend, dtype_name(dtype))
        with evaluator.frozen(), store.clock.stage("search"):
            scorer = evaluator.scorer(images, config.search.metric)
            yield StoredScorer(store, evaluator, scorer, inputs, files.SUPERNET), data, store


def _heading(scorer: StoredScorer, data: Data, found: ClassAccuracy) -> Record:
    return {
        "format": FORMAT,
        **scorer.scored_by,
        "split": scorer.inputs["split"],
        "images": scorer.num_images,
        "class_names": list(data.class_names),
        **split_figures(found),
    }
