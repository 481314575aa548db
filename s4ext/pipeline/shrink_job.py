"""`s4ext shrink`: all its stages in order, in a folder."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import s4ext
from s4ext.data import Data
from s4ext.errors import S4Error
from s4ext.evaluation import ClassAccuracy
from s4ext.latency import LatencyTable
from s4ext.pipeline import files, latency, warnings
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import Folder, claimed
from s4ext.pipeline.outputs import FIGURES
from s4ext.pipeline.preparation import backend_and_dtype, resolved
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.shrink_preparation import Task, load_images, open_original, with_latency
from s4ext.pipeline.shrink_stages import Judged, ShrinkStages
from s4ext.pipeline.shrink_timing import with_times
from s4ext.pipeline.store import Artefact
from s4ext.pipeline.wording import counted, visible
from s4ext.ranks import ALONE, Ranks
from s4ext.shrinking.settings import BASELINES, ShrinkConfig
from s4ext.shrinking.tokens import MERGES, SIZE, patches_left, without_tokens
from s4ext.validation import validated

STAGES = (
    *("load_data", "original", "statistics", "guess", "explore", "search"),
    *("baselines", "refit_in_sequence", "distillation", "test"),
)
_ORDER = ("original", *BASELINES, "searched", "faster guess")
_SIZES = ("subnet", "params", "macs")
# Raised when the same settings give another supernet, which cannot join an earlier one's files.
_REVISION = 2


def default_folder(model: str | None) -> Path:
    return Path("runs", f"{Path(model or 'model').name}-shrunk")


# The caller may have turned gradients off, and distillation comes last.
@torch.inference_mode(False)
def shrink_job(
    settings: Record,
    out: Path,
    progress: Progress,
    ranks: Ranks = ALONE,
    model: Any = None,
    source: Any = None,
) -> Record:
    """Do whatever `out` does not hold yet, and return the contents of its result.json.

    `model` and `source` are for what settings cannot name, such as a module and a `Dataset`.
    """
    with ranks.together():
        config = validated(ShrinkConfig, settings, "a shrink")
        model = config.model if model is None else model
        if (source := config.data if source is None else source) is None:
            raise S4Error("there are no images to shrink the model on: pass --data FOLDER")
        device = ranks.device(config.device)
        _, dtype = backend_and_dtype(config.evaluate, device)
        progress.advance("Read the model")
        original, task = open_original(config, model, source)
    # A table that will not do is refused before the images are decoded.
    table = None
    if limit := config.budget.latency:
        table = ranks.from_first(partial(latency.given_table, config.target, task.space))
    with claimed(out, "shrink", resolved(config), progress, ranks) as folder:
        with folder.clock.stage("load_data"), ranks.together():
            data = load_images(original, task, source, config.seed, progress)
        if limit:
            table = table or latency.stored_table(folder, config.target, task.space)
            with ranks.together():
                task = with_latency(task, original, limit, table)
        about = {
            "model": config.model or type(model).__name__,
            "budget": task.budget.to_dict(),
            "metric": "divergence",
            "dimensions": {name: each.scope for name, each in task.space.family.declared.items()},
        }
        with folder.clock.stage("load_data"):
            more = {"latency_table": table.digest if table else None, "revision": _REVISION}
            folder.begin(data, task.digest, device, dtype, **about, **more)
        if result := folder.result():
            return result
        noted = [_warn(folder, each) for each in _about_classes(task, data)]
        stages = ShrinkStages(config, task, data, folder, original)
        if task.known_classes and not task.new_classes and (own := _at_chance(stages.original())):
            # A head may have the right size or names, and never have been trained on them.
            anew = replace(task, new_classes=task.known_classes, known_classes=[])
            other = ShrinkStages(config, anew, data, folder, original)
            if not _at_chance(other.original()):
                task, stages = anew, other
                message = f"the model's own head scores {own}, so a new one is fitted"
                noted += [_warn(folder, each) for each in (message, *_about_classes(task, data))]
        del original
        outcome = _outcome(stages, folder, config, task)
        if scored := _at_chance(outcome.pop("validation")):
            is_shared = _at_chance(stages.original())
            fix = "Nor is the original: check the labels" if is_shared else "Raise the budget"
            message = f"the model is not clearly better than chance: it scores {scored}"
            noted.append(_warn(folder, f"{message}. {fix}, or add images"))
        if limit and (reason := warnings.too_slow(outcome["latency"])):
            noted.append(_warn(folder, reason))
        timings = folder.clock.timings(STAGES + ((latency.STAGE,) if limit else ()))
        images = {
            "train": len(data.train),
            "val": len(stages.images["val"]),
            "test": len(data.test),
        }
        return folder.finish(
            {"format": files.RESULT_FORMAT, "version": s4ext.__version__, "command": "shrink"}
            | about
            | {"images": images, "class_names": list(data.class_names), "warnings": noted}
            | {"failure": None, "timings": timings}
            | outcome
        )


def _outcome(stages: ShrinkStages, folder: Folder, config: ShrinkConfig, task: Task) -> Record:
    with folder.clock.stage("statistics"):
        supernet = stages.supernet()
    found = stages.candidates(supernet)
    models, space, timed = dict(found.models), task.space, None
    with folder.clock.stage("baselines"):
        if "first blocks" in models and not task.new_classes:
            models["first blocks"] = stages.regressed(models["first blocks"])
        judged = {name: stages.judged(made) for name, made in models.items()}
        winner = min(judged, key=lambda name: judged[name].harm)
        judged["original"] = stages.judged(stages.teacher, try_own_head=False)
    if limit := config.budget.latency:
        # The finish changes no shape, so only a model that meets its time gets one.
        ranked = list(dict.fromkeys([judged[winner].subnet, *found.standing_by]))
        subnet, timed = latency.timed_winner(
            folder, task.budget, limit, space.family, space.largest, ranked
        )
        winner = next((k for k in (winner, *models) if judged[k].subnet == subnet), "faster guess")
        if winner not in judged:
            with folder.clock.stage("baselines"):
                judged[winner] = stages.judged(stages.extracted(supernet, subnet))
    finish, training = [_step("closed form", judged[winner], True)], []

    def attempt(name: str, made: Artefact) -> None:
        own = stages.judged(made)
        finish.append(_step(name, own, is_better := own.harm < judged[winner].harm))
        judged[winner] = own if is_better else judged[winner]

    if config.finish.sequence and without_tokens(judged[winner].subnet) != task.weights.largest:
        with folder.clock.stage("refit_in_sequence"):
            attempt("refitted in sequence", stages.in_sequence(supernet, judged[winner].subnet))
    if stages.epochs:
        with folder.clock.stage("distillation"):
            attempt("distilled", made := stages.distilled(supernet, judged[winner].made))
        loss = [epoch["loss"] for epoch in made.record["epochs"]]
        training.append({"weights": files.MODEL, "loss": loss, "validation": None})
    folder.publish(judged[winner].made, files.MODEL)
    with folder.clock.stage("test"):
        tests = {k: stages.figures(own.made, "test", k == winner) for k, own in judged.items()}
    sizes = {name: _sizes(own.made.record, task) for name, own in judged.items()}
    comparison = [
        {"name": name, **sizes[name], "validation": _brief(judged[name].validation)}
        | {"test": _brief(tests[name]), "delivered": name == winner}
        for name in filter(judged.__contains__, _ORDER)
    ]
    test = tests[winner]
    best = sizes[winner] | {"test_accuracy": test["accuracy"]}
    if task.is_labelled:
        best |= {"standard_error": {"test_accuracy": test["standard_error"]}, "test": test}
    outcome = {"best": best, "comparison": comparison, "finish": finish, "training": training}
    outcome |= found.record | {"validation": judged[winner].validation}
    if timed and isinstance(table := task.budget.latency_table, LatencyTable):
        return with_times(folder, table, space, outcome, timed)
    return outcome


def _sizes(record: Record, task: Task) -> Record:
    sizes, subnet, family = {k: record[k] for k in _SIZES}, record["subnet"], task.weights.family
    if not task.tokens:
        return sizes
    side = subnet.get(SIZE, family.image_size)
    merges = subnet.get(MERGES, [0] * subnet["depth"])
    return sizes | {SIZE: side, "patches": patches_left((side // family.patch_size) ** 2, merges)}


def _brief(figures: Record) -> Record:
    return {name: figures[name] for name in FIGURES}


def _step(name: str, judged: Judged, is_kept: bool) -> Record:
    return {"name": name, "validation": _brief(judged.validation), "kept": is_kept}


def _warn(folder: Folder, message: str) -> str:
    folder.log("warning", f"warning: {message}", {"message": message})
    folder.progress.warned(message)
    return message


def _about_classes(task: Task, data: Data) -> list[str]:
    def some(names: list[str]) -> str:
        return f"{counted(len(names), 'class', 'classes')}, such as {visible(names[0])}"

    trained, messages = set(data.train.labels.unique().tolist()), []
    absent = [name for label, name in enumerate(data.class_names) if label not in trained]
    if task.new_classes and task.known_classes:
        messages.append(
            f"the model's head lacks {some(task.new_classes)}, so a new one is fitted, also for "
            f"the {len(task.known_classes):,} that it knows. To keep its own, name all classes as "
            "it does"
        )
    if task.new_classes and absent:
        messages.append(
            f"no training image is of {some(absent)}, so the new head cannot recognise those: add "
            "images of them"
        )
    return messages


def _at_chance(validation: Record) -> str | None:
    """The accuracy in words, if it is not clearly better than chance."""
    if validation["accuracy"] is None:
        return None
    images = np.array(validation["images_by_class"])
    recalls = np.array([own or 0 for own in validation["accuracy_by_class"]])
    found = ClassAccuracy((recalls * images).round().astype(np.int64)[None], images)
    return None if warnings.beats_chance(found) else warnings.against_chance_text(found)
