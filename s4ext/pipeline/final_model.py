"""`s4ext evaluate` with no subnets: a folder's final model, on images that it has not seen."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from s4ext.config.schema import CommonConfig, ScoringConfig
from s4ext.data.load import decode_data
from s4ext.data.split import Split
from s4ext.data.splits import SPLITS
from s4ext.data.statistics import data_digest
from s4ext.data.target import Target
from s4ext.errors import S4Error, S4Warning
from s4ext.evaluation import Evaluator
from s4ext.pipeline import files
from s4ext.pipeline.commands import FORMAT
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import check_ranks_agree, load_model
from s4ext.pipeline.migration import stored_seen
from s4ext.pipeline.outputs import measured, outputs_of, sizes_of
from s4ext.pipeline.preparation import data_source
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import open_supernet
from s4ext.ranks import Ranks
from s4ext.search.scoring import check_option
from s4ext.seen import Seen
from s4ext.supernet import Model, Supernet

UNRECORDED = "there is no record of the model's training, so it may have seen these images"


def read_final(
    folder: Path, config: CommonConfig, split: str | None, progress: Progress
) -> tuple[Model, Seen | None, Supernet | None]:
    """With what it has seen, if that is known, and a shrunk model's supernet."""
    model, header = load_model(folder), files.read_header(folder / files.JOURNAL)
    if not header or header["command"].startswith("train"):
        return model, stored_seen(folder, header["data"]) if header else None, None
    saved = open_supernet(folder, None)
    if saved.format_1:
        # That lists the images which it has seen.
        saved.images_to_score(data_source(config), split or "test", progress)
    return model, saved.supernet.seen, saved.supernet if header["command"] == "shrink" else None


def evaluate_model(
    folder: Path,
    config: ScoringConfig,
    split: str | None,
    labels: bool,
    progress: Progress,
    ranks: Ranks,
) -> Record:
    """A shrunk model is also compared with the original, which is its supernet's largest subnet."""
    model, seen, original = ranks.from_first(partial(read_final, folder, config, split, progress))
    with ranks.together():
        if model.family.outputs_features or not labels:
            labelled: bool | None = False
        else:
            labelled = None if original else True
        if not (original or labelled):
            raise S4Error("without labels there is nothing to measure, but for a shrunk model")
        decode = partial(progress.advance, "Decode images")
        # The original may take larger images than its shrunk model, which then resizes them.
        target, device = Target.of((original or model).preprocessing), ranks.device(config.device)
        found = decode_data(data_source(config), target, model.class_names, decode, False, labelled)
        if len(found.class_names) not in (0, model.family.num_classes):
            raise S4Error(
                f"the model has {model.family.num_classes:,} classes with no names, and the data "
                f"has {len(found.class_names):,}: pass data with the model's classes"
            )
        if not seen:
            warnings.warn(UNRECORDED, S4Warning, stacklevel=2)
        if split is None and "test" not in found.labels:
            found = replace(found, labels={"test": np.concatenate(list(found.labels.values()))})
        check_option("--split", split := split or "test", SPLITS)
        if seen and split == "test":
            # Validation images chose the model.
            seen = Seen(train=np.concatenate([seen.train, seen.val]), test=seen.test)
        data = found.divided(config.seed, seen)
        images: Split = getattr(data, split)
    check_ranks_agree(ranks, {"split": split}, {"data": data_digest(data)})
    progress.advance("Score the model")
    evaluator, reference = Evaluator(model.to(device), torch.float32, "torch"), None
    if original:
        whole = Evaluator(original.to(device), torch.float32, "torch")
        reference = outputs_of(ranks, whole, original.space.largest, images)
    outputs = outputs_of(ranks, evaluator, model.subnet, images)
    heading = {"format": FORMAT, "backend": evaluator.backend_name, "dtype": "float32"}
    heading |= {"split": split, "images": len(images), "class_names": list(data.class_names)}
    figures = measured(model.family, images, outputs, reference)
    return heading | sizes_of(model.family, model.subnet) | figures
