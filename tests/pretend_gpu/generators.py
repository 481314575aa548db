"""Generators for the card. As on a real one, a seed gives other numbers than on the host."""

import functools
import re
from contextlib import contextmanager

import torch

from tests.pretend_gpu.card import DEVICE, names_card

HostGenerator = torch._C.Generator
_SCRAMBLE = 0x5DEECE66D
_SEED_BYTES = 8
_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|dropout|multinomial|poisson|exponential|geometric|cauchy|gamma"
    "|dirichlet|binomial|gumbel|rrelu|scaled_dot_product"
)


class CardGenerator(HostGenerator):
    device = DEVICE

    def __new__(cls):
        return super().__new__(cls).manual_seed(67280421310721)  # PyTorch's default

    def manual_seed(self, seed):
        self._seed = seed % 2**64
        return super().manual_seed(self._seed ^ _SCRAMBLE)

    def initial_seed(self):
        return self._seed

    def get_state(self):
        """Of another length than the host's, so that neither takes the other's."""
        seed = list(self._seed.to_bytes(_SEED_BYTES))
        return torch.cat([super().get_state(), torch.tensor(seed, dtype=torch.uint8, device="cpu")])

    def set_state(self, state):
        if state.is_cuda or len(state) != len(self.get_state()):
            raise RuntimeError("RNG state is wrong size, or is not a torch.ByteTensor")
        self._seed = int.from_bytes(bytes(state[-_SEED_BYTES:].tolist()))
        return super().set_state(state[:-_SEED_BYTES].clone())


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""

    def __new__(cls, device="cpu"):
        return CardGenerator() if names_card(device) else HostGenerator(device)


DEFAULT = CardGenerator()


def given_in(arguments, keywords):
    values = (*arguments[-1:], keywords.get("generator"))
    return next((value for value in values if isinstance(value, HostGenerator)), None)


def check_device(generator, on_card):
    if generator is not None and isinstance(generator, CardGenerator) != on_card:
        expected, found = ("cuda", "cpu") if on_card else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")


@functools.cache
def may_draw(name):
    return bool(_DRAWS.search(name))


@contextmanager
def drawing_from_default():
    """Lend the card's default stream to the host's generator, which is the one that is read."""
    host, own = torch.default_generator, torch.default_generator.get_state()
    host.set_state(HostGenerator.get_state(DEFAULT))
    try:
        yield
    finally:
        HostGenerator.set_state(DEFAULT, host.get_state())
        host.set_state(own)
