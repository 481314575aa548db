"""Scores many subnets with the weights that they inherit from a supernet."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from s4ext.data import as_source
from s4ext.data.samples import as_tensor, check_not_empty
from s4ext.data.source import ImageSource, check_labels, check_positions, to_device
from s4ext.errors import S4Error
from s4ext.evaluation import metrics
from s4ext.evaluation.backend import Backend, Session
from s4ext.evaluation.batching import Memory, even_batch, preferred_batch
from s4ext.evaluation.by_class import ClassAccuracy
from s4ext.evaluation.features import FeatureSource
from s4ext.evaluation.plan import LEAVES_AT_ONCE, Plan, StepTable
from s4ext.evaluation.retry import BatchCeiling, explaining_lack_of_memory
from s4ext.evaluation.scorer import Quantity, Scorer
from s4ext.evaluation.selection import Selection
from s4ext.space import Subnet
from s4ext.space.values import checked_integer
from s4ext.supernet.network import Network

SubnetList = Subnet | Sequence[Subnet]

_LABELS_AT_ONCE = 256


class Evaluator:
    """Runs subnets on the supernet's device, computing what they have in common once.

    On the native back end, a subnet's logits for an image are the same bits whatever else is in
    the call. Each call reads the supernet's current weights, except inside `frozen()`.
    If the device runs out of memory, it warns and goes on with smaller batches.

    Args:
        supernet: a `Supernet`, or a `Model` to score as its own subnet.
        dtype: the type to compute in, by default the device's fastest. Our kernels take bfloat16
            and float32 on a CPU, and bfloat16 and float16 on a GPU. "int8", or `torch.int8`, rounds
            the blocks' weights and inputs to 8 bits: it is faster, less exact, and needs our
            kernels. The names "bf16", "fp16" and "fp32" will do too.
        backend: "native" (our kernels), "triton" or "torch", each of which runs or raises; or
            "auto", which checks and times them all on first use, and keeps the fastest for each
            shape. The default is "native" on a CPU, and "auto" on a GPU. In int8, "auto" checks our
            kernels, and a call raises `BackendError` if they fail.
        memory_limit: bytes for prepared weights, activations and images kept on a GPU. Results
            are extra, as is the child process in which "auto" checks the kernels. The default,
            beside the weights, is 4 GiB on a CPU (a quarter of a smaller machine or container),
            and half of a GPU's free memory.
        batch_size: the most images to run at once. The default is a `DataLoader`'s own, or what
            suits the device.
        choices: an earlier evaluator's `choices`. "auto" repeats each that passes its check here,
            whatever the timing.
        share: False runs each subnet alone and in full, for comparison.

    Raises:
        BackendError: the back end cannot run in that type on this device.

    Example:
        >>> Evaluator(supernet).accuracy(supernet.space.sample(100), data.val)
    """

    def __init__(
        self,
        supernet: Network,
        dtype: torch.dtype | str | None = None,
        backend: str | None = None,
        *,
        memory_limit: int | None = None,
        batch_size: int | None = None,
        choices: Mapping[str, str] | None = None,
        share: bool = True,
    ) -> None:
        if not isinstance(supernet, Network):
            raise S4Error(f"an evaluator needs a Supernet, not {type(supernet).__name__}")
        self.supernet = supernet
        self.memory_limit = (
            None if memory_limit is None else checked_integer("memory_limit", memory_limit, 1)
        )
        self._batch_size = (
            None if batch_size is None else checked_integer("batch_size", batch_size, 1)
        )
        self._share = share
        self._ceiling = BatchCeiling()
        self._requested = backend, dtype
        self._backend = Backend(backend, self.device, dtype, choices)
        # One entry for each open `frozen()`. Those of different threads may close in any order.
        self._frozen: list[Session] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frozen": []}

    @property
    def device(self) -> torch.device:
        return next(self.supernet.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self._current_backend().int8 else self._float_dtype

    @property
    def backend_name(self) -> str:
        """Such as "native-cpu", "torch-cuda" or "mixed-cuda"; "auto-..." until it has chosen."""
        return self._current_backend().name

    @property
    def choices(self) -> dict[str, str] | None:
        """What "auto" chose for each shape of call."""
        return self._current_backend().choices

    def logits(self, subnets: SubnetList, images: Any) -> Tensor:
        """The subnets' outputs: logits, or a backbone's features.

        Args:
            subnets: one subnet, or several.
            images: a tensor, or any data that `accuracy` takes, with labels or without.

        Returns:
            float32 of [subnets, images, classes], on the supernet's device.
        """
        metric = metrics.all_logits(self._outputs)
        return self._evaluate(subnets, Selection(self._source(images, labelled=False)), metric)

    def accuracy(self, subnets: SubnetList, data: Any, top_k: int = 1) -> NDArray[np.float64]:
        """Each subnet's share of images that it classifies correctly.

        Args:
            subnets: one subnet, or several.
            data: a split of `load_data`, `(images, labels)`, a `Dataset` or a `DataLoader`.
            top_k: an image is correct if its label is among this many top classes.

        Raises:
            S4Error: the data is empty, a label is out of range, or an output is not finite.
        """
        top_k = min(checked_integer("top_k", top_k, 1), self._outputs)
        images = Selection(self._resident(self._source(data)))
        return self._measure(subnets, images, metrics.hits(top_k, summed=True))

    def loss(self, subnets: SubnetList, data: Any) -> NDArray[np.float64]:
        """Each subnet's mean cross-entropy. `subnets` and `data` are as for `accuracy`."""
        return self._measure(subnets, Selection(self._resident(self._source(data))), metrics.LOSS)

    def divergence(self, subnets: SubnetList, data: Any, reference: Any) -> NDArray[np.float64]:
        """How far each subnet's outputs are from an original's, on average. It needs no labels.

        That is KL(original || subnet) for logits, and 1 - cosine for a backbone's features.

        Args:
            subnets: one subnet, or several.
            data: images, as for `logits`.
            reference: [images, outputs]: the original's outputs for those images, in their order.

        Raises:
            S4Error: the reference has another shape, or a value that is not finite.

        Example:
            >>> reference = evaluator.logits(space.largest, images)[0]
            >>> evaluator.divergence(subnets, images, reference)
        """
        return self.scorer(data, "divergence", reference).divergence(_listed(subnets))

    def correct(
        self, subnets: SubnetList, data: Any, indices: ArrayLike | None = None
    ) -> NDArray[np.bool_]:
        """[subnets, images]: whether the top class is the label.

        `subnets` and `data` are as for `accuracy`. `indices` chooses images, by default all.
        """
        return self._by_image("correct", subnets, Selection.of(self._source(data), indices))

    def losses(
        self, subnets: SubnetList, data: Any, indices: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """[subnets, images]: the cross-entropy. `subnets`, `data` and `indices`: see `correct`."""
        return self._by_image("losses", subnets, Selection.of(self._source(data), indices))

    def divergences(
        self, subnets: SubnetList, data: Any, reference: Any, indices: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """[subnets, images]: what `divergence` averages, given its `subnets` and `data`.

        `indices` chooses images, by default all. `reference` has a row for every image even so.
        """
        source = self._source(data, labelled=False)
        reference = self._checked_reference(reference, source)
        return self._by_image("divergences", subnets, Selection.of(source, indices), reference)

    def accuracy_by_class(self, subnets: SubnetList, data: Any) -> ClassAccuracy:
        """Each class's recall, with balanced accuracy and the score of guessing the commonest.

        `subnets` and `data` are as for `accuracy`.
        """
        return self.scorer(data).by_class(_listed(subnets))

    def scorer(
        self, data: Any, metric: str = "accuracy", reference: Any = None, temperature: float = 1
    ) -> DataScorer:
        """The score on this data, as a function for `explore` and `evolve`. Higher is better.

        It keeps a frozen front end's features from one call to the next, and can be pickled.

        Args:
            data: as for `accuracy`. "divergence" needs no labels, and reads none.
            metric: "accuracy" or "balanced_accuracy"; or "loss" or "divergence", whose score is
                minus that figure.
            reference: the original's outputs, as for `divergence`.
            temperature: a divergence divides both models' logits by it. Above 1, a few confident
                images no longer decide the mean, so fewer images rank subnets well.
        """
        if not (isinstance(temperature, Real) and 0 < float(temperature) < math.inf):
            raise S4Error(f"temperature must be a positive number, not {temperature!r}")
        source = self._source(data, labelled=metric != "divergence")
        if reference is not None or metric == "divergence":
            reference = self._checked_reference(reference, source)
        # A front end reads its images only once, so they need not move to the device.
        source = source if self.supernet.front_end else self._resident(source)
        return DataScorer(self, source, metric, reference, temperature)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Prepare the weights once for all calls inside. The supernet must not change meanwhile."""
        session = self._session()
        self._frozen.append(session)
        try:
            yield
        finally:
            self._frozen.remove(session)

    @property
    def _float_dtype(self) -> torch.dtype:
        return self._current_backend().dtype

    @property
    def _native(self) -> bool:
        """Whether a front end runs on the kernels. On a GPU all back ends share its features."""
        return self.device.type == "cpu" and self._current_backend().contenders == ["native"]

    @property
    def _outputs(self) -> int:
        return self.supernet.family.num_classes

    def _current_backend(self) -> Backend:
        if self._backend.device != self.device:
            name, dtype = self._requested
            self._backend = Backend(name, self.device, dtype, None)
            self._ceiling = BatchCeiling()
        return self._backend

    def _session(self) -> Session:
        return next(iter(self._frozen), None) or Session(self.supernet, self._current_backend())

    def _memory(self, session: Session) -> Memory:
        device, dtype = session.backend.device, session.backend.dtype
        return Memory(self.supernet, device, dtype, session.weight_itemsize, self.memory_limit)

    def _source(self, data: Any, labelled: bool = True) -> ImageSource:
        data = as_tensor(data, "images") if isinstance(data, np.ndarray) else data
        if isinstance(data, Tensor) and not labelled:
            self.supernet.check_images(data)
        return as_source(
            data,
            num_classes=self.supernet.family.num_classes,
            preprocessing=self.supernet.preprocessing,
            class_names=self.supernet.class_names,
            seen=getattr(self.supernet, "seen", None),
            labelled=labelled,
        )

    def _checked_reference(self, reference: Any, source: ImageSource) -> Tensor:
        wanted = f"the original's outputs, of shape {[len(source), self._outputs]}"
        if not isinstance(reference, Tensor | np.ndarray):
            raise S4Error(f"a divergence needs a reference: {wanted}")
        reference = as_tensor(reference, "the reference")
        if reference.shape != (len(source), self._outputs):
            raise S4Error(f"the reference must be {wanted}, not {list(reference.shape)}")
        if not reference.isfinite().all():
            raise S4Error("the reference holds NaN or infinity")
        return reference.detach().to("cpu", torch.float32)

    def _resident(self, source: ImageSource) -> ImageSource:
        return source.resident(self.device, self._memory(self._session()).for_images)

    def _features(self, source: ImageSource) -> FeatureSource | None:
        if not (self.supernet.front_end and self._share):
            return None
        limit = self._memory(self._session()).for_features
        return FeatureSource(self.supernet, source, self._float_dtype, limit, native=self._native)

    def _by_image(
        self,
        quantity: Quantity,
        subnets: SubnetList,
        images: Selection,
        reference: Tensor | None = None,
        temperature: float = 1,
    ) -> NDArray[Any]:
        if quantity != "divergences":
            metric = metrics.LOSSES if quantity == "losses" else metrics.hits(1, summed=False)
            return self._measure(subnets, images, metric)
        if reference is None:
            raise S4Error("a divergence needs a reference: pass one to scorer()")
        if images.positions is not None:
            check_positions(images.positions, len(reference))
            reference = reference[images.positions]
        of_features = self.supernet.family.outputs_features
        return self._measure(
            subnets, images, metrics.divergence(reference, of_features, temperature)
        )

    def _measure(self, subnets: SubnetList, images: Selection, metric: metrics.Metric) -> NDArray:
        """A value for each subnet and image or, if the metric is summed, each subnet's mean."""
        if metric.summed:
            check_not_empty(images.count)
        values = self._evaluate(subnets, images, metric).cpu().numpy()
        return values / images.count if metric.summed else values

    @torch.no_grad()
    def _evaluate(self, subnets: SubnetList, images: Selection, metric: metrics.Metric) -> Tensor:
        table = StepTable(self.supernet, _listed(subnets))
        if images.features is None and not table.fits_one_plan:
            images = replace(images, features=self._features(images.source))
        session, device = self._session(), self.device
        room = self._memory(session).for_refits
        with explaining_lack_of_memory(device), torch.autocast(device.type, enabled=False):
            results = metric.zeros(len(table), images.count, device)
            for plan in table.plans(self._share, room) if images.count else ():
                batch = self._batch(plan, table, images, session)
                run = partial(self._run_plan, plan, images, metric, session)
                by_leaf = self._ceiling.run(run, batch, device)
                results[torch.from_numpy(plan.subnets)] = by_leaf[torch.from_numpy(plan.leaves)]
        return results

    def _batch(self, plan: Plan, table: StepTable, images: Selection, session: Session) -> int:
        """Under "auto", the kernels have then been checked on batches of that size."""
        backend, network = session.backend, self.supernet
        steps = plan.steps
        if backend.calibration:
            # The same wish for every plan, so that one probe serves them all.
            steps = [step for each in network.covering_subnets for step in network.steps(each)]
        wanted = self._batch_size or images.source.batch_size
        wanted = wanted or preferred_batch(steps, backend.device, backend.dtype)
        most = self._memory(session).largest_batch(plan, images.image_elements())
        most = min(wanted, most, max(len(images.source), images.count))
        if backend.calibration:
            most = min(most, backend.calibration.cover(network, table, most, self._share))
        return even_batch(images.count, most, backend.device)

    def _run_plan(
        self, plan: Plan, images: Selection, metric: metrics.Metric, session: Session, size: int
    ) -> Tensor:
        device, dtype = session.backend.device, session.backend.dtype
        classes, walker = self._outputs, session.walker(plan, size)
        results = metric.zeros(plan.leaf_count, images.count, device)
        # Both are read once, at the end, so that the host never waits for a GPU in between.
        checksum = torch.zeros((), dtype=torch.float64, device=device)
        label_range = torch.zeros(2, dtype=torch.int64, device=device)
        for span, batch, targets in images.batches(size, device):
            if metric.reference is not None:
                targets = to_device(metric.reference[span], device)
            elif metric.reads_labels and targets.is_cpu:
                check_labels(targets, classes)
            elif metric.reads_labels:
                label_range = torch.stack(torch.cat([label_range, targets]).aminmax())
            if images.features is None:
                batch = self.supernet.first_input(batch, dtype, self._native)
            groups = walker(batch)
            del batch
            for first, logits in zip(range(0, len(results), LEAVES_AT_ONCE), groups, strict=True):
                metric.add(results[first : first + LEAVES_AT_ONCE], span, logits, targets)
                checksum += logits.sum(dtype=torch.float32)
        check_labels(label_range.cpu(), classes)
        if metric.shape == () and not checksum.isfinite():
            raise S4Error(
                f"some logits are not finite in {self.dtype}, so no score would mean anything: the "
                "weights or the images hold NaN or infinity, or the type's range is too small"
            )
        return results


class DataScorer(Scorer):
    """An evaluator on one set of images."""

    def __init__(
        self,
        evaluator: Evaluator,
        source: ImageSource,
        metric: str,
        reference: Tensor | None,
        temperature: float,
    ) -> None:
        super().__init__(metric, len(source), evaluator._outputs)
        self._evaluator, self._source, self._reference = evaluator, source, reference
        self._temperature = temperature
        self._features: FeatureSource | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_features": None}

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        self._check_labelled()
        labels = np.zeros(self.num_images, dtype=np.int64)
        for start in range(0, self.num_images, _LABELS_AT_ONCE):
            span = slice(start, min(start + _LABELS_AT_ONCE, self.num_images))
            labels[span] = self._source.read(span)[1].cpu().numpy()
        return labels

    def measure(self, quantity: Quantity, subnets: Sequence[Subnet], indices: Any) -> NDArray[Any]:
        if quantity != "divergences":
            self._check_labelled()
        images = Selection.of(self._source, indices, self._current_features())
        return self._evaluator._by_image(
            quantity, subnets, images, self._reference, self._temperature
        )

    def run_by(self, evaluator: Evaluator) -> DataScorer:
        """The same from another evaluator of the supernet. They share the images and features."""
        twin = copy.copy(self)
        twin._evaluator, twin._features = evaluator, self._current_features()
        return twin

    def _current_features(self) -> FeatureSource | None:
        dtype, native = self._evaluator._float_dtype, self._evaluator._native
        if self._features is None or not self._features.is_current(dtype, native):
            self._features = None  # Frees their memory first.
            self._features = self._evaluator._features(self._source)
        return self._features

    def _check_labelled(self) -> None:
        if self.metric == "divergence":
            raise S4Error("a divergence scorer reads no labels: make another for accuracy or loss")


def _listed(subnets: SubnetList) -> list[Subnet]:
    if not isinstance(subnets, Subnet | Iterable):
        raise S4Error(f"subnets must be a Subnet or a list of them, not {type(subnets).__name__}")
    return [subnets] if isinstance(subnets, Subnet) else list(subnets)
