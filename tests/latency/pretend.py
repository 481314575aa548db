"""A machine whose times follow a known law, on a clock of its own. It exports nothing."""

import math
import random

import pytest

from s4ext.latency import rounds, runtimes
from s4ext.latency.pieces import Entrance, StepPiece

CALL, ENTRANCE = 30, 50


def law(step):
    """Microseconds. Small multiplications are less efficient, so no count predicts it."""
    return 15 + step.macs**0.85 / 300 + math.sqrt(step.output_elements) / 2


class Machine:
    def __init__(self):
        self.now, self.noise, self.exported, self.slowdown = 0.0, 0.0, [], lambda subnet: 1
        self.is_slow = lambda now: False
        self._rng = random.Random(0)

    def true(self, family, subnet):
        """A whole model is slower than its parts, and by no constant factor."""
        steps = family.of_model(subnet).steps(subnet)
        return CALL + 1.3 * ENTRANCE + sum(1.3 * law(step) + 4 for step in steps)

    def model(self, model):
        assert not model.family.refit
        self.exported.append(model.subnet)
        return self.taking(self.true(model.family, model.subnet) * self.slowdown(model.subnet))

    def pieces(self, pieces):
        for piece in pieces:
            self.exported.append(piece)
            if isinstance(piece, StepPiece):
                yield self.taking(CALL + law(piece.step))
            else:
                yield self.taking(CALL + ENTRANCE * isinstance(piece, Entrance))

    def taking(self, microseconds):
        def call():
            is_disturbed = self._rng.random() < self.noise
            factor = self._rng.uniform(1.5, 10) if is_disturbed else 1 + self.is_slow(self.now)
            self.now += 1e-6 * microseconds * factor

        return call


def installed(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(rounds, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(rounds, "_fixed_task", machine.taking(1000))
    monkeypatch.setattr(rounds, "_PACE", rounds._Pace())
    for name in runtimes.RUNTIMES:
        monkeypatch.setitem(runtimes.RUNTIMES, name, lambda target: machine)
    return machine


@pytest.fixture
def machine(monkeypatch):
    return installed(monkeypatch)
