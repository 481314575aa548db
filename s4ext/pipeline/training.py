"""Builds, seeds and trains networks. A training that is cut off carries on from its checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from s4ext.data import Data
from s4ext.data.statistics import channel_statistics
from s4ext.errors import S4Error
from s4ext.evaluation import Evaluator
from s4ext.evaluation.retry import is_out_of_memory
from s4ext.families import Family
from s4ext.geometry import CENTRAL_SQUARE
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import Folder, stated_options
from s4ext.pipeline.preparation import Setup
from s4ext.pipeline.scores import StoredScorer, divided, scoring_inputs
from s4ext.pipeline.store import Artefact, Store
from s4ext.pretrained.refitted import whole_supernet, with_refit, within
from s4ext.seeding import derive_seed, seeded
from s4ext.space import SearchSpace, Subnet
from s4ext.supernet import Model, Preprocessing, Supernet
from s4ext.supernet.storage import DAMAGE, load_tensors, save_tensors
from s4ext.training.recipe import Recipe
from s4ext.training.trainer import training

CHECKPOINT_FORMAT = 1
FINAL_MODEL = 0  # Supernets are numbered from 1.

_WEIGHTS, _TRAINING = range(2)


@dataclass(frozen=True)
class Training:
    """All that decides a trained network. The device and the ranks only change its rounding."""

    header: Record
    """Has the digests of the "data" and of any pretrained "weights"."""
    family: Family
    architecture: Record
    """A space or a subnet."""
    recipe: Recipe
    seed: int
    number: int
    """Each has initial weights and an order of training of its own."""
    start: str | None = None
    """Names the trained weights that it starts from."""

    @property
    def kind(self) -> str:
        return "model" if self.number == FINAL_MODEL else "supernet"

    @property
    def inputs(self) -> Record:
        own = {name: value for name, value in vars(self).items() if name != "header"}
        digests = {name: self.header[name] for name in ("data", "weights")}
        return (
            own | digests | {"family": stated_options(self.family), "recipe": self.recipe.to_dict()}
        )

    def run(
        self,
        store: Store,
        build: Callable[[], Supernet | Model],
        data: Data,
        device: torch.device,
        name: str,
        task: str,
    ) -> Artefact:
        """The trained network, with its "epochs". `name` is what the journal calls it."""

        def compute(folder: Path) -> Record:
            try:
                return self._train(store, folder, build, data, device, name, task)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            section = "retrain" if self.number == FINAL_MODEL else "train"
            raise S4Error(
                f"{device} ran out of memory in training, on batches of {self.recipe.batch_size}: "
                f"free it, add GPUs or set a lower {section}.batch_size, and repeat the command"
            )

        made = store.stage(self.kind, self.inputs, compute, task)
        fields = {"architecture": self.architecture, "seconds": made.seconds, "sha256": made.sha256}
        store.log("training", name, fields | made.record)
        return made

    def _train(
        self,
        store: Store,
        folder: Path,
        build: Callable[[], Supernet | Model],
        data: Data,
        device: torch.device,
        name: str,
        task: str,
    ) -> Record:
        ranks, checkpoint = store.ranks, folder / files.CHECKPOINT
        state, header = ranks.from_first(partial(read_checkpoint, checkpoint))
        epochs, total = header["epochs"], self.recipe.epochs_on(len(data.train))

        def log(number: int) -> None:
            fields = {"weights": name, "number": number, "total": total}
            store.log("epoch", f"{name}, epoch {number}", fields | epochs[number - 1])

        if epochs:
            store.clock.add(sum(epoch["seconds"] for epoch in epochs))
            store.progress.resumed(task, len(epochs))
        for number in range(len(epochs)):
            log(number + 1)
        with seeded(derive_seed(self.seed, self.number, _WEIGHTS)):
            network = _as_checkpointed(build(), state).to(device)
        on_step = partial(store.progress.advance, task)
        on_step()
        validate = _validation(store, network, data)
        seed = derive_seed(self.seed, self.number, _TRAINING)
        with training(network, data.train, self.recipe, seed, ranks) as trainer:
            if state:
                trainer.restore(state)
            del state
            while len(epochs) < total:
                epoch = asdict(trainer.run_epoch(len(epochs), on_step))
                epochs.append(epoch | {"validation": validate()})
                if len(epochs) < total:
                    ranks.from_first(partial(save_tensors, trainer.state(), checkpoint, header))
                log(len(epochs))
        ranks.from_first(partial(network.save, folder))
        return {"epochs": epochs}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], Record]:
    """The trainer's state, and a header with the "epochs" so far. Without a file, the start."""
    if not path.exists():
        return {}, {"format": CHECKPOINT_FORMAT, "epochs": []}
    try:
        return load_tensors(path, CHECKPOINT_FORMAT)
    except DAMAGE:
        raise S4Error(f"{path} is damaged: delete it, and that training starts again") from None


def _as_checkpointed(network: Supernet | Model, state: dict[str, Tensor]) -> Supernet | Model:
    """Earlier releases sliced a pretrained supernet, so their checkpoints hold no statistics."""
    is_sliced = bool(state) and not any(name.endswith(".factor") for name in state)
    if is_sliced and isinstance(network, Supernet) and network.family.refit:
        space = with_refit(network.space, False)
        return Supernet(space, network.preprocessing, network.class_names)
    return network


def model_scorer(
    store: Store, header: Record, model: Model, sha256: str, data: Data, split: str, metric: str
) -> StoredScorer:
    """Scores a final model as its users will run it, so that they get the same figure."""
    evaluator = Evaluator(model, torch.float32, "torch")
    inputs = scoring_inputs(header, sha256, split, "torch", "float32")
    scorer = evaluator.scorer(getattr(data, split), metric)
    return StoredScorer(store, evaluator, scorer, inputs, files.MODEL)


def _validation(store: Store, network: Supernet | Model, data: Data) -> Callable[[], float | None]:
    """Gives a model's accuracy with its weights of the moment. It decides nothing."""
    if isinstance(network, Supernet) or "val" not in data.splits:
        return lambda: None
    scorer = Evaluator(network, torch.float32, "torch").scorer(data.val)
    images = np.arange(scorer.num_images)
    return lambda: float(divided(store.ranks, scorer, "correct", [network.subnet], images).mean())


class Builder:
    """Makes networks as they are before training."""

    def __init__(self, setup: Setup, data: Data, store: Folder) -> None:
        self._setup, self._family, self._data, self._store = setup, setup.space.family, data, store

    def supernet(self, space: SearchSpace) -> Supernet:
        if self._setup.pretrained:
            return within(self._store.load(Supernet, self._whole), space, Supernet)
        return Supernet(space, self._preprocessing, self._data.class_names)

    def model(self, subnet: Subnet) -> Model:
        return Model(self._family, subnet, self._preprocessing, self._data.class_names)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        statistics = self._family.preprocessing() or channel_statistics(self._data.train)
        return self._as_begun(Preprocessing(self._family.image_size, *statistics))

    @cached_property
    def _whole(self) -> Artefact:
        """Stored: another machine may round to another order, which would spoil a warm start."""
        setup, data, size = self._setup, self._data, self._family.image_size
        task = "Measure the pretrained model"

        def build() -> Supernet:
            assert setup.pretrained
            with seeded(derive_seed(setup.config.seed)):
                model = setup.pretrained.model(size, data.class_names).to(setup.device)
            model.preprocessing = self._as_begun(model.preprocessing)
            is_trained = None not in setup.pretrained.known_classes(data.class_names)
            on_step = partial(self._store.progress.advance, task)
            return whole_supernet(model, data.train, on_step, head_is_trained=is_trained)

        inputs = {name: self._store.header[name] for name in ("data", "weights")}
        inputs |= {"size": size, "seed": setup.config.seed}
        return self._store.network("pretrained", inputs, build)

    def _as_begun(self, preprocessing: Preprocessing) -> Preprocessing:
        """A run of format 1 keeps to central squares, also for the networks that it has left."""
        is_format_1 = self._data.geometry == CENTRAL_SQUARE
        return replace(preprocessing, geometry=CENTRAL_SQUARE) if is_format_1 else preprocessing
