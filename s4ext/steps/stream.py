"""What passes between steps once tokens are merged. Before that it is a plain tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """Tokens of [images, tokens, width], with what merging needs to know of them."""

    tokens: Tensor
    sizes: Tensor | None = None
    """[images, tokens]: how many patches each token stands for. None before the first merge."""
    keys: Tensor | None = None
    """[images, tokens, channels]: an attention's mean keys, for the merge that follows it."""

    @classmethod
    def of(cls, x: Tensor | Stream) -> Stream:
        return x if isinstance(x, Stream) else cls(x)

    @property
    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.tokens, self.sizes, self.keys

    def to(self, dtype: torch.dtype) -> Stream:
        rest = (None if each is None else each.to(dtype) for each in (self.sizes, self.keys))
        return Stream(self.tokens.to(dtype), *rest)

    def passed_on(self, tokens: Tensor, keys: Tensor | None = None) -> Any:
        """New values of its first tokens, with their sizes: a stream, or else a plain tensor."""
        if self.sizes is None:
            return tokens if keys is None else Stream(tokens, None, keys)
        is_whole = tokens.shape[1] == self.sizes.shape[1]
        return Stream(tokens, self.sizes if is_whole else self.sizes[:, : tokens.shape[1]], keys)
