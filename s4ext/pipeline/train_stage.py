"""One training on its own: a space's supernet, or one subnet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from s4ext.config.schema import Config, EvaluateConfig, ExploreConfig, TrainingConfig
from s4ext.config.subnet_file import read_one_subnet
from s4ext.data import Data
from s4ext.devices import named_device
from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.building import FINAL_MODEL, Builder, new_training
from s4ext.pipeline.folder import claimed_empty
from s4ext.pipeline.preflight import check_batches
from s4ext.pipeline.preparation import data_source, set_up
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import Saved, load_for_run, record_data
from s4ext.pretrained.heads import with_classes
from s4ext.seeding import derive_seed, seeded
from s4ext.space import SearchSpace
from s4ext.supernet import Model, Supernet
from s4ext.yaml_text import as_yaml

FORMAT = 1


def train_anew(
    config: Config, subnet_file: Path | None, out: Path, progress: Progress
) -> dict[str, Any]:
    """The start space's supernet, as a run's first would be, or one subnet of the family."""
    # Nothing is explored or scored here, so those sections must not stop the training.
    unused = {"explore": ExploreConfig(), "evaluate": EvaluateConfig(backend="torch")}
    setup = replace(set_up(config.model_copy(update=unused), splits=("train",)), config=config)
    family = setup.space.family
    subnet = read_one_subnet(subnet_file, family.steps) if subnet_file else None
    if subnet and config.retrain.finetune and not setup.pretrained:
        raise S4Error("retrain.finetune needs weights to start from: pass a supernet as --start")
    with claimed_empty(out):
        data = load_for_run(setup, progress)
        builder = Builder(setup, data)

        def build() -> Supernet | Model:
            if subnet is None:
                return builder.supernet(setup.space)
            if config.retrain.finetune:
                return builder.supernet(setup.space).extract(subnet)
            return builder.model(subnet)

        return _train(
            build, setup.space, bool(subnet), data, config, setup.resolved(), out, progress
        )


def train_further(
    config: TrainingConfig, start: Saved, subnet_file: Path | None, out: Path, progress: Progress
) -> dict[str, Any]:
    """A saved supernet, or one subnet, by default with the weights that it inherits."""
    supernet, source = start.supernet, data_source(config)
    subnet = read_one_subnet(subnet_file, supernet.steps) if subnet_file else None
    named_device(config.device)
    with claimed_empty(out):
        data = start.images_to_train(source, config.seed, progress)
        if start.is_autoformers:
            with seeded(derive_seed(config.seed)):
                supernet = with_classes(supernet, data.class_names)
        # From here on its outputs mean these classes, in whatever order later data lists them.
        supernet.class_names = data.class_names
        resolved = config.model_dump(exclude={"retrain": {"sampling"}}) | {"data": source}

        def build() -> Supernet | Model:
            if subnet is None:
                return supernet
            if config.retrain.finetune:
                return supernet.extract(subnet)
            return Model(supernet.family, subnet, supernet.preprocessing, data.class_names)

        return _train(build, supernet.space, bool(subnet), data, config, resolved, out, progress)


def _train(
    build: Callable[[], Supernet | Model],
    space: SearchSpace,
    is_subnet: bool,
    data: Data,
    config: TrainingConfig,
    resolved: dict[str, Any],
    out: Path,
    progress: Progress,
) -> dict[str, Any]:
    kind, number = ("subnet", FINAL_MODEL) if is_subnet else ("supernet", 1)
    recipe = config.retrain if is_subnet else config.train
    device = named_device(config.device)
    if not is_subnet:
        check_batches(space, device, len(data.train), {"train": recipe})
    on_step = partial(progress.advance, f"Train the {kind}")
    on_step()
    with new_training(build, data.train, recipe, config.seed, number, device) as (network, trainer):
        epochs = [trainer.run_epoch(epoch, on_step) for epoch in range(trainer.epochs)]
    network.save(out)
    files.write_whole(out / files.CONFIG, as_yaml(resolved))
    record_data(out, data)
    return {
        "format": FORMAT,
        "trained": kind,
        "folder": str(out),
        "epochs": [asdict(epoch) for epoch in epochs],
    }
