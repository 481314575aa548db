"""Prints the kernels' memory traffic and resources: `python -m tests.cuda.figures`."""

import torch

from tests import emulator, targets
from tests.cuda import machine_code, traffic
from tests.cuda.workloads import record_all


def print_table(heading, rows):
    for cells in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print()


def largest_shared_kilobytes(target, card):
    with emulator.card(card):
        launches = sorted(record_all(target), key=lambda launch: launch.shared_bytes)
    return {launch.kernel: f"{launch.shared_bytes / 1024:.1f}" for launch in launches}


def print_resources(target):
    used = machine_code.resources()
    architectures = sorted({architecture for architecture, _ in used})
    shared = [largest_shared_kilobytes(target, card) for card in emulator.CARDS.values()]
    heading = [f"Registers, {name}" for name in architectures]
    heading += [f"KiB, {name}" for name in emulator.CARDS]
    rows = [
        [
            f"`{kernel.replace('_kernel', '').replace('Bf16,', '').replace('<Bf16>', '')}`",
            *(used[architecture, kernel].registers for architecture in architectures),
            *(on_card.get(kernel, "-") for on_card in shared),
        ]
        for kernel in sorted(shared[0])
    ]
    print_table(["Kernel", *heading], rows)


def print_traffic(target):
    rows = []
    for name, call in (traffic.CALLS | traffic.INT8_CALLS).items():
        counted = traffic.measure(call(target))
        ratios = (f"{size / counted.minimum:.2f}" for size in (counted.moved, counted.requested))
        conflicts = counted.total("bank_conflicts")
        rows.append([name, len(counted.launches), f"{counted.minimum:,}", *ratios, conflicts])
    heading = ["Call", "Launches", "Minimum, bytes", "Moved", "Requested", "Bank conflicts"]
    print_table(heading, rows)


if __name__ == "__main__":
    with targets.open_target("emulator", torch.bfloat16) as emulated:
        print_traffic(emulated)
        if reason := machine_code.why_unreadable():
            raise SystemExit(f"no table of registers: {reason}")
        print_resources(emulated)
