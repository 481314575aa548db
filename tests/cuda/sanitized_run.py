"""The child process of test_sanitizers.py: every workload, and then two broken kernels."""

import os
import sys

from s4ext.ops import library
from tests import emulator, targets
from tests.cuda.workloads import WORKLOADS, result


class TightTarget(targets.Target):
    """Every array ends where its allocation does, so that ASan sees an overrun."""

    def embed(self, tensor, margin=0, offset=0):
        return super().embed(tensor, 0, offset)


def run_workloads():
    for dtype in library.DTYPES["cuda"]:
        target = TightTarget("emulator", dtype, targets.PoisonedKernels(emulator.load()))
        for name, workload in WORKLOADS.items():
            for card in (emulator.Card(), emulator.Card(8, 84, 99 * 1024)):
                with emulator.card(card):
                    assert result(workload(target)).isfinite().all(), name


def run_in_a_fork(kernel):
    """A sanitizer ends the process that it catches."""
    if os.fork() == 0:
        emulator.run_broken(kernel)
        os._exit(0)
    os.wait()


if __name__ == "__main__":
    run_workloads()
    print(sys.argv[1], file=sys.stderr, flush=True)
    for kernel in sys.argv[2:]:
        run_in_a_fork(kernel)
