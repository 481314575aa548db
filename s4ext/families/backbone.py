"""A frozen pretrained ViT as a front end. Saved networks hold its digest, not its weights."""

from __future__ import annotations

import copy
import hashlib
import json
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from s4ext.errors import S4Error, S4Warning
from s4ext.families.backbone_sources import Source, find_source
from s4ext.families.family import nearest_multiples
from s4ext.families.native_backbone import NativeBackbone, UnusualBlocks
from s4ext.geometry import Geometry
from s4ext.ops import library
from s4ext.steps.front_end import FrontEnd

_DIGEST_BYTES = 32
# In tokens of the backbone's width: a layer's queries, keys, values, norms and hidden layers.
_SCRATCH_A_LAYER = 24


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """The libraries and the hub fail in many ways, and draw from the global generator."""
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            yield
    except S4Error:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise S4Error(f"{problem} ({type(error).__name__}: {cause:.300})") from error


@dataclass(frozen=True)
class BackboneConfig:
    """All that is known of a backbone without its weights."""

    name: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    geometry: Geometry
    layers: int
    tokens: int
    width: int
    settings: str = field(repr=False)

    @classmethod
    def read(cls, name: str, image_size: int | None) -> BackboneConfig:
        with _explained(f"cannot read backbone {name}: check its name, or pass a folder"):
            source = find_source(name)
            model = source.outline(None)
        with _explained(f"backbone {name} is no ViT with the same tokens in every layer"):
            own_size, patch, mean, std, geometry = source.pixels(model)
            if (size := image_size or own_size) != own_size:
                if size % patch:
                    raise S4Error(
                        f"backbone {name} cuts patches of {patch} px, which do not divide "
                        f"image_size {size}: use {nearest_multiples(size, patch)}"
                    )
                model = source.outline(size)
            with torch.device("meta"):
                outputs = source.tokens(model.eval(), torch.empty(1, len(mean), size, size), None)
            ((_, tokens, width),) = {output.shape for output in outputs}
        settings = json.dumps(source.settings, sort_keys=True)
        return cls(name, size, mean, std, geometry, len(outputs), tokens, width, settings)


class _Pretrained:
    """One backbone's weights, shared by all networks that use them."""

    def __init__(self, config: BackboneConfig) -> None:
        with _explained(f"cannot load the weights of backbone {config.name}"):
            self._source: Source = find_source(config.name)
            if json.dumps(self._source.settings, sort_keys=True) != config.settings:
                raise S4Error(f"the config of {config.name} has changed: make the family again")
            model = self._source.pretrained(config.image_size).eval().requires_grad_(False)
        self._config, self.digest = config, _digest(config, model)
        self._model = model
        self._copies = {(torch.device("cpu"), torch.float32): model}

    def __call__(self, images: Tensor, layers: int) -> Tensor:
        key = images.device, images.dtype
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = copy.deepcopy(self._model).to(*key)
        return torch.stack(list(self._source.tokens(self._copies[key], images, layers))[::-1], 1)

    @cached_property
    def native(self) -> NativeBackbone | None:
        config = self._config
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                shape = len(config.mean), config.image_size, config.image_size
                return NativeBackbone(self._source, self._model, config.layers, shape)
        except UnusualBlocks as reason:
            message = f"backbone {config.name} runs on PyTorch, which is slower: {reason}"
            warnings.warn(message, S4Warning, stacklevel=2)
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _pretrained, (self._config, self.digest)


def _digest(config: BackboneConfig, model: nn.Module) -> bytes:
    """Leaves out the tensors' names and order, which change between releases of the libraries."""
    tensors = (tensor.contiguous().numpy() for tensor in model.state_dict().values())
    parts = sorted(hashlib.sha256(tensor.data).digest() for tensor in tensors)
    return hashlib.sha256(b"".join([config.settings.encode(), *parts])).digest()


_IN_USE: WeakValueDictionary[tuple[BackboneConfig, bytes | None], _Pretrained]
_IN_USE = WeakValueDictionary()


def _pretrained(config: BackboneConfig, digest: bytes | None) -> _Pretrained:
    """The weights with this digest or, with none, those that the name gives now."""
    if in_use := _IN_USE.get((config, digest)):
        return in_use
    loaded = _Pretrained(config)
    if digest not in (None, loaded.digest):
        raise S4Error(
            f"backbone {config.name} is not the one that these weights were trained on: its "
            "weights or its config have changed. Restore it, or train again"
        )
    return _IN_USE.setdefault((config, loaded.digest), loaded)


class Backbone(FrontEnd):
    """Gives [images, layers, tokens, width] for the last `layers` layers, the last one first."""

    def __init__(self, config: BackboneConfig, layers: int) -> None:
        super().__init__()
        self._config, self._layers = config, layers
        # On the meta device a state is about to be loaded, and that says which weights to use.
        self._weights = None if torch.empty(0).is_meta else _pretrained(config, None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layers, self._config.tokens, self._config.width

    @property
    def identity(self) -> Hashable:
        return self._config, self.digest

    @property
    def scratch_elements(self) -> int:
        config = self._config
        return config.tokens * config.width * (_SCRATCH_A_LAYER + config.layers + 2 * self._layers)

    @property
    def digest(self) -> bytes:
        return self._weights.digest if self._weights else bytes(_DIGEST_BYTES)

    def forward(self, images: Tensor) -> Tensor:
        if self._weights is None or images.shape[0] == 0:
            if images.shape[0] and not images.is_meta:
                raise S4Error("this network was made on the meta device: load a state into it")
            return images.new_empty((images.shape[0], *self.shape))
        return self._weights(images, self._layers)

    def natively(self, images: Tensor) -> Tensor:
        is_taken = images.is_cpu and images.dtype in library.DTYPES["cpu"] and len(images)
        if is_taken and self._weights and (native := self._weights.native):
            return native(images, self._layers)
        return self.in_groups(images)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.digest), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._weights = _pretrained(self._config, bytes(state.tolist()))

    def extra_repr(self) -> str:
        return f"{self._config.name!r}, frozen, last {self._layers} layers"
