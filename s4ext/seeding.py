"""Seeds for the global generators, which timm and PyTorch's initialisers draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*path: int) -> int:
    """An independent 32-bit seed for each path, such as (seed, epoch)."""
    return int(np.random.SeedSequence(path[0], spawn_key=path[1:]).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed Python, NumPy, and PyTorch on the CPU and `device`. Restore them all on leaving."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    try:
        # Python's and NumPy's generators run the same algorithm, so each gets a seed of its own.
        random.seed(derive_seed(seed, 0))
        np.random.seed(derive_seed(seed, 1))
        for generator in generators:
            generator.manual_seed(derive_seed(seed, 2))
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
