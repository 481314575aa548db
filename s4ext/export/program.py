"""A model as a `torch.export` program, from raw pixels to logits."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import torch
import torch.fx.config
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from s4ext.errors import S4Error
from s4ext.steps.merge import Merge
from s4ext.supernet import Model

CONFIG = "config.json"
INPUT, OUTPUT = "images", "logits"

# Of the largest logit. Rounding in float32 stays far below it, and a wrong operator far above.
_TOLERANCE = 1e-3
# Another runtime may break a near tie between two merges the other way, which changes that image's
# logits. A wrong operator fails on every image, so such a place in a batch gets new ones.
_DRAWS_WITH_MERGES = 8


class Classifier(nn.Module):
    """A float32 copy of a model on the CPU, with all of its preprocessing in the graph."""

    def __init__(self, model: Model, resize: bool) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).to("cpu", torch.float32)
        self.resize = resize
        self.requires_grad_(False).eval()
        # Before any tracing, whose fake tensors would otherwise stay in the model's caches.
        self.samples = [(images, self._expected(images)) for images in self._sample_images()]
        if not all(logits.isfinite().all() for _, logits in self.samples):
            raise S4Error("the model's logits are not finite: did its training diverge?")

    @property
    def free_axes(self) -> dict[int, str]:
        return {0: "batch", 2: "height", 3: "width"} if self.resize else {0: "batch"}

    def forward(self, images: Tensor) -> Tensor:
        preprocessing = self.model.preprocessing
        # Either cast to float also puts a check of the input's type into the program.
        pixels = preprocessing.resampled(images) if self.resize else images.float()
        return self.model(preprocessing.normalised(pixels))

    def check(self, path: Path, run: Callable[[Tensor], Tensor]) -> None:
        """Raise unless `run`, which executes that file, gives the model's own logits."""
        for sample in self.samples:
            passed = torch.tensor(False)
            for images, logits in self._draws(*sample):
                errors, largest = (
                    (run(images) - logits).abs().flatten(1).amax(1),
                    logits.abs().max(),
                )
                passed = passed | (errors <= _TOLERANCE * largest + self._rounding(images, logits))
                if passed.all():
                    break
            else:
                error = errors.max()
                raise S4Error(
                    f"{path.name} would be off by {error:.2g} in logits of up to {largest:.2g}, on "
                    f"images of shape {list(images.shape)}: upgrade torch and the ONNX packages, "
                    "or export without resizing or without this format"
                )

    def _draws(self, images: Tensor, logits: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """This sample and, for a model that merges tokens, others of its shape."""
        yield images, logits
        if any(isinstance(step, Merge) for step in self.model.steps(self.model.subnet)):
            for seed in range(1, _DRAWS_WITH_MERGES):
                other = _noise(images.shape, torch.Generator().manual_seed(seed))
                yield other, self._expected(other)

    def _expected(self, images: Tensor) -> Tensor:
        return self.model(images if self.resize else self.model.preprocessing.normalised(images))

    def _rounding(self, images: Tensor, logits: Tensor) -> float:
        """What whole levels change. Another runtime may round a near tie the other way."""
        preprocessing = self.model.preprocessing
        if not (self.resize and preprocessing.geometry.is_exact):
            return 0
        unrounded = preprocessing.normalised(preprocessing.resampled(images, rounded=False))
        return float((self.model(unrounded) - logits).abs().max())

    def _sample_images(self) -> Iterator[Tensor]:
        """The first is traced, so its free sizes differ from each other and from 1."""
        side, generator = self.model.family.image_size, torch.Generator().manual_seed(0)
        sizes = [(2 * side + 3, 2 * side + 8), (side, side), (side + 2, side // 2 + 1)]
        for batch, size in zip((2, 1, 3), sizes, strict=True):
            shape = (batch, self.model.family.in_chans, *(size if self.resize else (side, side)))
            yield _noise(shape, generator)


def _noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """PyTorch takes one for every sum of symbolic sizes, over a quarter of an export's time."""
    # Older releases lack the setting, and ignore it.
    settings, name = vars(torch.fx.config), "do_not_emit_stack_traces"
    before, settings[name] = settings.get(name, False), True
    try:
        yield
    finally:
        settings[name] = before


@without_stack_traces()
def trace(classifier: Classifier) -> ExportedProgram:
    shape = dict.fromkeys(classifier.free_axes, Dim.DYNAMIC)
    images = classifier.samples[0][0]
    program = torch.export.export(classifier, (images,), dynamic_shapes=(shape,), strict=False)
    for node in program.graph.nodes:
        # These hold the paths of the machine that exports.
        node.meta.pop("stack_trace", None)
    for name, constant in program.constants.items():
        # Views of one tensor are not saved reliably.
        program.constants[name] = constant.clone()
    return program


def write_program(
    classifier: Classifier, program: ExportedProgram, config: str, path: Path
) -> None:
    bare = copy.copy(program)
    bare.example_inputs = None  # They would be stored as a pickle.
    # Through memory, since torch's own writer aborts the process when the disk is full.
    with BytesIO() as archive:
        torch.export.save(bare, archive, extra_files={CONFIG: config})
        path.write_bytes(archive.getvalue())
    with warnings.catch_warnings():
        # Torch 2.11 warns of its own way of reading the weights.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        loaded = torch.export.load(path)
    classifier.check(path, loaded.module())
