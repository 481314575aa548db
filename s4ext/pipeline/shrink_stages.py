"""The stages of `s4ext shrink` that make and measure networks. The first rank does the fitting."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from s4ext.data import Data
from s4ext.data.split import Split
from s4ext.devices import dtype_name
from s4ext.evaluation import Evaluator
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import Folder
from s4ext.pipeline.outputs import Outputs, measured, outputs_of, parts, sizes_of
from s4ext.pipeline.scores import StoredScorer, agreed_evaluator, scoring_inputs
from s4ext.pipeline.shrink_preparation import Task
from s4ext.pipeline.shrink_search import SUPERNET, JointSearching, Searching
from s4ext.pipeline.store import Artefact
from s4ext.pipeline.training import read_checkpoint
from s4ext.refitting import refit_supernet
from s4ext.shrinking import baselines, heads
from s4ext.shrinking.distillation import Distillation, default_epochs
from s4ext.shrinking.search import LocalSearch
from s4ext.shrinking.sequence import refitted_in_sequence
from s4ext.shrinking.settings import BASELINES, ShrinkConfig
from s4ext.shrinking.tokens import without_tokens
from s4ext.space import Subnet
from s4ext.supernet import Model, Supernet
from s4ext.supernet.storage import load_tensors, save_tensors

MOST_VALIDATION_IMAGES = 1000
_HEAD_MACS, _LEAST_HEAD_IMAGES, _MOST_HEAD_IMAGES = 5e13, 2000, 20_000
# The evaluator's limit on a CPU: prepared and refitted weights, and then activations.
_BYTES_A_PARAMETER, _WORKING_BYTES = 12, 2**30
_OUTPUTS_FORMAT = 1


@dataclass(frozen=True)
class Judged:
    """A model, with its figures on the validation images."""

    made: Artefact
    subnet: Subnet
    validation: Record
    harm: float
    """Its loss with new classes, and else its divergence. Both vary far less than accuracy."""


@dataclass(frozen=True)
class Candidates:
    """What the search hands on."""

    models: dict[str, Artefact]
    """The closed-form ones, by name."""
    record: Record
    """The fields of result.json on the search."""
    standing_by: list[Subnet]
    """The best first, for a winner that misses its time."""


class ShrinkStages:
    """Each method reuses what the store holds. Between stages no network stays in memory."""

    def __init__(
        self, config: ShrinkConfig, task: Task, data: Data, store: Folder, original: Model
    ) -> None:
        self._config, self._task, self._data, self._store = config, task, data, store
        self._device, header = store.ranks.device(config.device), store.header
        # On a GPU, "auto" would check hundreds of shapes, each of which runs only a few times.
        default = "native" if self._device.type == "cpu" else "torch"
        self._backend = config.evaluate.backend or default
        self._family, self._dtype = original.family, getattr(torch, header["dtype"])
        # The fits have no loss scaling, which float16 would need.
        self._fit_dtype = torch.bfloat16 if self._dtype == torch.bfloat16 else torch.float32
        self._shared = {name: header[name] for name in ("data", "device", "dtype")}
        self._shared["seed"] = config.seed
        affordable = int(_HEAD_MACS / original.family.count_macs(original.subnet))
        count = config.fit.head_images or min(
            max(affordable, _LEAST_HEAD_IMAGES), _MOST_HEAD_IMAGES
        )
        self.images = {
            "train": _sample(data.train, count, config.seed, every_class=bool(task.new_classes)),
            "val": _sample(data.val, MOST_VALIDATION_IMAGES, config.seed),
            "test": data.test,
        }
        """Those that heads are fitted on, that judge, and that test."""
        given = config.epochs
        self.epochs = default_epochs(original, len(data.train)) if given is None else given
        with store.clock.stage("original"):
            self.teacher = self._teacher(original)

    def _teacher(self, original: Model) -> Artefact:
        def build() -> Model:
            original.record_training(self._data.train.seen, self._data.train.levels)
            return self._with_own_head(original) if self._task.new_classes else original

        inputs = {
            "weights": self._task.digest,
            "family": original.family.to_dict(),
            "preprocessing": asdict(original.preprocessing),
            "class_names": original.class_names,
            "head_images": len(self.images["train"]) if self._task.new_classes else None,
        }
        return self._model("original", inputs, build)

    def original(self) -> Record:
        """Its figures on the validation images."""
        with self._store.clock.stage("original"):
            return self.figures(self.teacher, "val")

    def supernet(self) -> Artefact:
        task, views = "Collect statistics", self._config.fit.views

        def build(folder: Path) -> Record:
            train, options = self._data.train, self._fitting(task)
            supernet, errors = refit_supernet(
                self._read(self.teacher), train, views=views, **options
            )
            supernet.record_training(train.seen, train.levels)
            supernet.save(folder)
            return errors

        inputs: Record = {"original": self.teacher.sha256, "views": views}
        inputs["space"] = self._task.weights.to_dict()
        made = self._on_first("supernet", inputs, build, task)
        self._store.publish(made, SUPERNET)
        return made

    def candidates(self, made: Artefact) -> Candidates:
        store, val, budget = self._store, self.images["val"], self._task.budget
        with store.clock.stage("guess"):
            reference = self._reference("val", slice(0, len(val)))
            supernet = store.load(Supernet, made).extended(**self._task.tokens).to(self._device)
        # The weights' axes decide the images, so that all budgets share the measured cuts.
        plan = LocalSearch.of(self._config, self._task.weights, budget, len(val))
        plan = replace(plan, whole=supernet.space)
        limit = _WORKING_BYTES + _BYTES_A_PARAMETER * sum(p.numel() for p in supernet.parameters())
        limited = limit if self._device.type == "cpu" else None
        evaluator = agreed_evaluator(store, supernet, self._backend, self._dtype, val, limited)
        inputs = scoring_inputs(store.header, made.sha256, "val", self._backend, "") | self._shared

        def scorer(count: int) -> StoredScorer:
            some, temperature = val.take(slice(count)), self._config.search.temperature
            own = evaluator.scorer(some, "divergence", reference[:count], temperature)
            more = {"images": count, "temperature": temperature}
            return StoredScorer(store, evaluator, own, inputs | more, SUPERNET)

        wanted = BASELINES if self._config.baselines is None else self._config.baselines
        with evaluator.frozen():
            kind = JointSearching if self._task.tokens else Searching
            searching = kind(store, plan, scorer, made.record)
            best, record = searching.searched(self._config.evaluate)
            with store.clock.stage("baselines"):
                subnets = {"searched": best} | searching.baselines(wanted)
                standing_by = (
                    searching.standing_by(subnets.values()) if budget.latency_table else []
                )
                record["curve"] = searching.curve(self._config.curve, val, reference)
        with store.clock.stage("baselines"):
            models = {
                name: self._model("extracted", _within(made, own), partial(supernet.extract, own))
                for name, own in subnets.items()
            }
            first = "first blocks" in wanted and baselines.first_blocks(supernet.space, budget)
            if first:
                build = partial(baselines.truncated, supernet, first)
                models["first blocks"] = self._model("truncated", _within(made, first), build)
        record |= {"backend": evaluator.backend_name, "dtype": store.header["dtype"]}
        return Candidates(models, record, standing_by)

    def extracted(self, supernet: Artefact, subnet: Subnet) -> Artefact:
        def build() -> Model:
            whole = Supernet.load(supernet.folder).to(self._device)
            return whole.extended(**self._task.tokens).extract(subnet)

        return self._model("extracted", _within(supernet, subnet), build)

    def regressed(self, made: Artefact) -> Artefact:
        """The model, with its head fitted to the original's outputs."""
        train = self.images["train"]
        outputs = torch.cat([self._reference("train", part) for part in parts(train)])

        def build() -> Model:
            # A backbone whose stream cannot be rotated has no last layer to fit.
            if "head.weight" in (model := self._read(made)).state_dict():
                heads.fit_to_outputs(model.get_submodule("head"), self._features(model), outputs)
            return model

        return self._model("regressed", {"model": made.sha256, "images": len(train)}, build)

    def judged(self, made: Artefact, try_own_head: bool = True) -> Judged:
        """With new classes, the better of the model and the same with a head of its own."""
        is_new, models = bool(self._task.new_classes), [made]
        if is_new and try_own_head:
            inputs = {"model": made.sha256, "images": len(self.images["train"])}
            models += [self._model("head", inputs, lambda: self._with_own_head(self._read(made)))]
        found = [(each, self.figures(each, "val")) for each in models]
        subnet, measure = (
            Subnet.from_dict(made.record["subnet"]),
            "loss" if is_new else "divergence",
        )
        return min((Judged(m, subnet, own, own[measure]) for m, own in found), key=lambda j: j.harm)

    def in_sequence(self, supernet: Artefact, subnet: Subnet) -> Artefact:
        """The weights are refitted with all the tokens, where the two models' streams line up."""
        task, views = "Refit in sequence", self._config.finish.views

        def build() -> Model:
            whole, options = Supernet.load(supernet.folder).to(self._device), self._fitting(task)
            images = self._data.train, self.images["val"]
            weights = without_tokens(subnet)
            refitted = refitted_in_sequence(whole, weights, *images, views=views, **options)
            if not self._task.tokens:
                return refitted
            model = whole.extended(**self._task.tokens).extract(subnet)
            model.load_state_dict(refitted.state_dict() | {"pos_embed": model.pos_embed})
            return model

        return self._model("sequence", _within(supernet, subnet) | {"views": views}, build, task)

    def distilled(self, supernet: Artefact, start: Artefact) -> Artefact:
        """Its record has the "epochs"."""
        store, task, total = self._store, "Distil", self.epochs

        def compute(folder: Path) -> Record:
            checkpoint, student, job = folder / files.CHECKPOINT, None, None

            def begin() -> Record:
                nonlocal student, job
                student, whole = self._read(start), Supernet.load(supernet.folder).to(self._device)
                settings = total, self._config.seed, self._fit_dtype
                job = Distillation(student, whole, self._data.train, *settings)
                state, header = read_checkpoint(checkpoint)
                if state:
                    job.load_state_dict(state)
                return header

            def run_epoch() -> Record:
                assert job and student
                began, loss = time.perf_counter(), job.run_epoch()
                epoch = {"loss": loss, "seconds": time.perf_counter() - began}
                if job.epoch < total:
                    save_tensors(
                        job.state_dict(), checkpoint, header | {"epochs": [*epochs, epoch]}
                    )
                else:
                    student.save(folder)
                return epoch

            header = store.ranks.from_first(begin)
            if epochs := header["epochs"]:
                store.clock.add(sum(epoch["seconds"] for epoch in epochs))
                store.progress.resumed(task, len(epochs))
            # An epoch at a time, so that no other rank waits for longer than that.
            while len(epochs) < total:
                store.progress.advance(task, len(epochs), total)
                epochs.append(store.ranks.from_first(run_epoch))
                fields = {"weights": files.MODEL, "number": len(epochs), "total": total}
                store.log("epoch", f"{files.MODEL}, epoch {len(epochs)}", fields | epochs[-1])
            return start.record | {"epochs": epochs}

        inputs = {"supernet": supernet.sha256, "start": start.sha256, "epochs": total}
        return store.stage("distilled", self._shared | inputs, compute, task)

    def figures(self, made: Artefact, split: str, as_delivered: bool = False) -> Record:
        """A delivered model runs as its users will run it, so that they get the same figures."""
        store, images = self._store, self.images[split]
        dtype, backend = (torch.float32, "torch") if as_delivered else self._for_models
        reference = partial(self._reference, split)
        # First, so that their time does not count as this model's.
        for part in parts(images):
            reference(part)

        def compute(_: object) -> Record:
            store.progress.advance("Test" if split == "test" else "Validate")
            if made is self.teacher:
                return measured(self._family, images, reference, reference)
            outputs = self._outputs(made, images, dtype, backend)
            return measured(self._family, images, outputs, reference)

        inputs = {"model": made.sha256, "original": self.teacher.sha256, "split": split}
        inputs |= {"backend": backend, "run_in": dtype_name(dtype)}
        return store.stage("figures", self._shared | inputs, compute).record

    @property
    def _for_models(self) -> tuple[torch.dtype, str]:
        """One pass of one model would not repay the checks of "auto"."""
        return self._dtype, "torch" if self._backend == "auto" else self._backend

    def _outputs(self, made: Artefact, images: Split, dtype: torch.dtype, backend: str) -> Outputs:
        model = self._store.load(Model, made).to(self._device)
        return outputs_of(self._store.ranks, Evaluator(model, dtype, backend), model.subnet, images)

    def _reference(self, split: str, part: slice) -> Tensor:
        """The original's outputs."""
        store, images = self._store, self.images[split]

        def compute(folder: Path) -> Record:
            store.progress.advance("Run the original")
            own = {"outputs": self._outputs(self.teacher, images, *self._for_models)(part)}
            path, header = folder / "outputs.safetensors", {"format": _OUTPUTS_FORMAT}
            store.ranks.from_first(partial(save_tensors, own, path, header))
            return {}

        inputs = {"original": self.teacher.sha256, "split": split, "images": len(images)}
        inputs |= {"part": [part.start, part.stop], "backend": self._backend}
        path = store.stage("outputs", self._shared | inputs, compute).file
        return store.ranks.from_first(lambda: load_tensors(path, _OUTPUTS_FORMAT)[0]["outputs"])

    def _on_first(
        self, kind: str, inputs: Record, build: Callable[[Path], Record], task: str | None
    ) -> Artefact:
        def compute(folder: Path) -> Record:
            if task:
                self._store.progress.advance(task)
            return self._store.ranks.from_first(partial(build, folder))

        return self._store.stage(kind, self._shared | inputs, compute, task)

    def _model(
        self, kind: str, inputs: Record, build: Callable[[], Model], task: str | None = None
    ) -> Artefact:
        """Its record has the model's "subnet" and its costs."""

        def save(folder: Path) -> Record:
            (model := build()).save(folder)
            return sizes_of(model.family, model.subnet)

        return self._on_first(kind, inputs, save, task)

    def _read(self, made: Artefact) -> Model:
        return Model.load(made.folder).to(self._device)

    def _fitting(self, task: str) -> Record:
        on_step = partial(self._store.progress.advance, task)
        return {"seed": self._config.seed, "dtype": self._fit_dtype, "on_step": on_step}

    def _features(self, model: Model) -> Tensor:
        on_step = partial(self._store.progress.advance, "Fit a head")
        return heads.features_of(model, self.images["train"], self._fit_dtype, on_step)

    def _with_own_head(self, model: Model) -> Model:
        head = model.to(self._device).get_submodule("head")
        heads.fit_to_labels(head, self._features(model), self.images["train"].labels)
        return model


def _within(supernet: Artefact, subnet: Subnet) -> Record:
    return {"supernet": supernet.sha256, "subnet": subnet.to_dict()}


def _sample(images: Split, count: int, seed: int, every_class: bool = False) -> Split:
    """In random order, so that the first few are a sample too."""
    order = np.random.default_rng(seed).permutation(len(images))
    if every_class:
        first = np.unique(images.labels.numpy()[order], return_index=True)[1]
        order, count = (
            np.concatenate([order[first], np.delete(order, first)]),
            max(count, len(first)),
        )
    return images.take(order[:count])
