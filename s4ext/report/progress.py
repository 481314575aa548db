"""How far an unfinished run has come."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from s4ext.pipeline import files
from s4ext.pipeline.wording import counted, network_name
from s4ext.report.state import RunState, Training


@dataclass(frozen=True)
class Step:
    name: str
    status: Literal["finished", "unfinished", "not begun"]
    detail: str = ""


def steps(run: RunState) -> list[Step]:
    return [_explore(run), _search(run), _retrain(run), _test(run)]


def _explore(run: RunState) -> Step:
    name, done = "Explore", len(run.iterations)
    if run.explored:
        return Step(name, "finished", counted(done, "iteration") if done else "none was asked for")
    most = counted(run.config["explore"]["iterations"], "iteration")
    return Step(name, "unfinished", "; ".join([f"{done} of at most {most}", *_supernet(run)]))


def _search(run: RunState) -> Step:
    name = "Search"
    if run.search:
        return Step(name, "finished", counted(len(run.search["generations"]), "generation"))
    if run.searched:
        return Step(name, "unfinished", "its scores are shown when it ends")
    if run.explored:
        return Step(name, "unfinished", "; ".join(["no candidate is scored yet", *_supernet(run)]))
    return Step(name, "not begun")


def _retrain(run: RunState) -> Step:
    name = "Fine-tune" if run.config["retrain"]["finetune"] else "Retrain"
    final = next((each for each in run.trainings if each.weights == files.MODEL), None)
    if final is None:
        return Step(name, "unfinished", "no epoch yet") if run.search else Step(name, "not begun")
    return Step(name, "finished" if run.has_model else "unfinished", _epochs(final))


def _test(run: RunState) -> Step:
    if run.best and "test_accuracy" in run.best.accuracies:
        return Step("Test", "finished")
    return Step("Test", "unfinished" if run.has_model else "not begun")


def _supernet(run: RunState) -> list[str]:
    """The latest supernet's training, if there is one."""
    return [f"{network_name(each.weights)} has {_epochs(each)}" for each in run.trainings[-1:]]


def _epochs(training: Training) -> str:
    return f"{len(training.losses):,} of {counted(training.epochs, 'epoch')}"
