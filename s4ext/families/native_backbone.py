"""A backbone's blocks on the CPU's kernels. Its own library still embeds the patches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from s4ext.families.backbone_sources import Source
from s4ext.ops import library
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import ACTIVATIONS, Layer, Norm
from s4ext.timm_layout import Tensors, add_missing_biases, convert_block

_BLOCK = "blocks.0"
# The error that a block may have in fp32: shares of what it adds, and of the stream.
_OF_BRANCH, _OF_STREAM = 1e-4, 5e-7
_LOUDER = 100


class UnusualBlocks(Exception):
    """A backbone's blocks do something that the kernels do not."""


class _Embedded(Exception):
    """Carries the first block's input out of a model."""


class _Exit(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> NoReturn:
        raise _Embedded(hidden_states)


@dataclass(frozen=True)
class _Block:
    tensors: Tensors
    """By their names within a block."""
    eps: float
    heads: int
    head_dim: int
    hidden: int
    gated: bool
    activation: str

    def converted(self, convert: Callable[[Tensor], Tensor]) -> _Block:
        return replace(self, tensors={name: convert(each) for name, each in self.tensors.items()})

    def _layer(self, name: str) -> Layer:
        return Layer(self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def _norm(self, name: str) -> Norm:
        return Norm(self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"], self.eps)

    def run(self, ops: Kernels, x: Tensor) -> Tensor:
        layer, norm, has_norms = self._layer, self._norm, "attn.q_norm.weight" in self.tensors
        (x,) = ops.attention(
            x,
            layer("attn.qkv"),
            layer("attn.proj"),
            [self.heads],
            self.head_dim,
            norm=norm("norm1"),
            qk_norm=(norm("attn.q_norm"), norm("attn.k_norm")) if has_norms else None,
            add_input=True,
        )
        return ops.mlp(
            x,
            layer("mlp.fc1"),
            layer("mlp.fc2"),
            [self.hidden],
            norm=norm("norm2"),
            activation=self.activation,
            gated=self.gated,
            add_input=True,
        )[0]


class NativeBackbone:
    """Reads a model's blocks by their tensors' names, and checks each on an image of `shape`.

    Raises:
        UnusualBlocks: if one is no usual pre-norm block.
    """

    def __init__(
        self, source: Source, model: nn.Module, layers: int, shape: tuple[int, ...]
    ) -> None:
        self._source, self._model, self._ops = source, model, Kernels()
        self._prepared: dict[tuple[torch.dtype, str], tuple[nn.Module, list[_Block]]] = {}
        generator = torch.Generator().manual_seed(0)
        image = torch.randn(1, *shape, generator=generator, dtype=torch.float32)
        try:
            lists = (m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
            self._modules = next(each for each in lists if len(each) == layers)
            with torch.autocast("cpu", enabled=False):
                self._activation = self._checked_activation(image)
        except UnusualBlocks:
            raise
        # A model of another kind may lack anything that is asked of it.
        except Exception as error:
            raise UnusualBlocks(f"its blocks are of an unknown kind ({error!r:.100})") from error

    def __call__(self, images: Tensor, layers: int) -> Tensor:
        """[images, layers, tokens, width], with the last layer first."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            stem, blocks = self._for_type(images.dtype)
            # One at a time, since PyTorch's rounding depends on the batch.
            x = torch.cat([self._embedded(stem, image.contiguous()) for image in images.split(1)])
            features = x.new_empty(len(x), layers, *x.shape[1:])
            for from_end, block in reversed(list(enumerate(blocks[::-1]))):
                x = block.run(self._ops, x)
                if from_end < layers:
                    features[:, from_end] = x
        return features

    def _for_type(self, dtype: torch.dtype) -> tuple[nn.Module, list[_Block]]:
        def prepared(tensor: Tensor) -> Tensor:
            return self._ops.prepare(tensor.to(dtype)) if tensor.dim() == 2 else tensor.to(dtype)

        if (key := (dtype, library.instruction_set())) not in self._prepared:
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                blocks = (self._read(each, self._activation) for each in self._modules)
                packed = [block.converted(prepared) for block in blocks]
                self._prepared[key] = self._stem().to(dtype), packed
        return self._prepared[key]

    def _stem(self) -> nn.Module:
        """A copy of the model that ends where its blocks begin."""
        return copy.deepcopy(
            self._model, {id(self._modules): type(self._modules)().append(_Exit())}
        )

    def _embedded(self, stem: nn.Module, image: Tensor) -> Tensor:
        try:
            self._source.tokens(stem, image, 1)
        except _Embedded as reached:
            return reached.args[0].contiguous()
        raise UnusualBlocks("its blocks are not in one list")

    def _read(self, module: nn.Module, activation: str) -> _Block:
        state, heads = module.state_dict(), self._source.heads(self._model)
        tensors = {self._source.timm_name(f"{_BLOCK}.{k}"): v.clone() for k, v in state.items()}
        add_missing_biases(tensors)
        hidden = tensors[f"{_BLOCK}.mlp.fc2.weight"].shape[1]
        gated = len(tensors.get(f"{_BLOCK}.mlp.fc1.weight", ())) != hidden
        convert_block(tensors, _BLOCK, heads, gated)
        tensors = {name.removeprefix(f"{_BLOCK}."): each for name, each in tensors.items()}
        eps = next(each.eps for each in module.modules() if isinstance(each, nn.LayerNorm))
        head_dim = tensors["attn.proj.weight"].shape[1] // heads
        return _Block(tensors, eps, heads, head_dim, hidden, gated, activation)

    def _checked_activation(self, image: Tensor) -> str:
        """The one with which our blocks give what the library's do. They all share it."""
        first = self._embedded(self._stem(), image)
        usual = self._trials(self._model, self._modules, image, first)
        activation = min(ACTIVATIONS, key=usual[-1])
        for errors in (usual, self._trials(*self._with_loud_mlps(), image, first)):
            for index, error in enumerate(errors):
                if not error(activation) <= 1:
                    raise UnusualBlocks(f"its block {index} computes something that ours do not")
        return activation

    def _trials(
        self, model: nn.Module, blocks: Iterable[nn.Module], image: Tensor, first: Tensor
    ) -> list[Callable[[str], float]]:
        """For each block, our error with an activation, as a share of what is allowed."""

        def error(block: nn.Module, x: Tensor, expected: Tensor, activation: str) -> float:
            found = self._read(block, activation).run(self._ops, x.contiguous())
            allowed = _OF_BRANCH * (expected - x).norm() + _OF_STREAM * x.norm()
            return float((found - expected).norm() / allowed)

        streams = pairwise([first, *self._source.tokens(model, image, None)])
        return [partial(error, block, *pair) for block, pair in zip(blocks, streams, strict=True)]

    def _with_loud_mlps(self) -> tuple[nn.Module, Iterable[nn.Module]]:
        """A copy and its blocks, in which an activation that is clipped would show."""
        shared: dict[int, Any] = {id(each): each for each in self._model.parameters()}
        for block in self._modules:
            for name, gain in block.named_parameters(_BLOCK):
                if self._source.timm_name(name) == f"{_BLOCK}.norm2.weight":
                    shared[id(gain)] = nn.Parameter(_LOUDER * gain, requires_grad=False)
        return copy.deepcopy((self._model, self._modules), shared)
