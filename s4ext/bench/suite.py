"""The benchmark's rows by name, and the machine that they ran on."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from functools import partial

import torch

from s4ext import __version__
from s4ext.bench.baseline import ExtractedModels
from s4ext.bench.contest import Contest, Setting
from s4ext.bench.ladder import ladder_workload
from s4ext.bench.operators import against_strided_views
from s4ext.bench.subnets import Form, against_plain_loop, relative_against_absolute
from s4ext.bench.workloads import CIFAR, SHUNTED, SMALL, SWIN, Workload
from s4ext.devices import dtype_name, machine_of, named_device, named_dtype
from s4ext.errors import S4Error
from s4ext.evaluation.backend import Backend
from s4ext.ops import library

RANDOM_SUBNETS, _FAMILY_SUBNETS = 300, 100
Builder = Callable[[str, Setting], Contest]


def _one(workload: Workload, name: str, setting: Setting, form: Form = "eager") -> Contest:
    # With nothing shared and every token computed, only the kernels count.
    subnets = [workload.space.center]
    return against_plain_loop(name, workload, subnets, setting, share=False, form=form)


def _random(workload: Workload, name: str, setting: Setting, form: Form = "eager") -> Contest:
    subnets = workload.space.sample(RANDOM_SUBNETS, seed=0)
    return against_plain_loop(name, workload, subnets, setting, form=form)


def _uniform(workload: Workload, name: str, setting: Setting) -> Contest:
    return against_plain_loop(name, workload, workload.uniform_subnets(), setting)


def _family(workload: Workload, name: str, setting: Setting) -> Contest:
    subnets = workload.space.sample(_FAMILY_SUBNETS, seed=0)
    return against_plain_loop(name, workload, subnets, setting, loop=ExtractedModels)


GROUPS: dict[str, dict[str, Builder]] = {
    "evaluator": {
        "small-one": partial(_one, SMALL),
        "small-random": partial(_random, SMALL),
        "small-uniform": partial(_uniform, SMALL),
        "cifar-random": partial(_random, CIFAR),
        "small-relative": lambda name, setting: relative_against_absolute(name, SMALL, setting),
    },
    "families": {
        "swin-random": partial(_family, SWIN),
        "shunted-random": partial(_family, SHUNTED),
        "ladder-random": lambda name, setting: _family(ladder_workload(), name, setting),
    },
    "operators": {
        f"{workload.name}-{kind}": partial(against_strided_views, workload, kind)
        for workload in (SMALL, CIFAR)
        for kind in ("linear", "mlp", "attention")
    },
    "compiled": {
        "small-one-compiled": partial(_one, SMALL, form="compiled"),
        "small-random-compiled": partial(_random, SMALL, form="compiled"),
    },
    "graphed": {"small-random-graphed": partial(_random, SMALL, form="graphed")},
}
ROWS = {name: builder for group in GROUPS.values() for name, builder in group.items()}


def why_unavailable(name: str, setting: Setting) -> str | None:
    if name in GROUPS["operators"] and setting.int8:
        return f"{name} times a public operator, and those take float types only"
    needs_gpu = name in GROUPS["graphed"] and setting.device.type != "cuda"
    return f"{name} times CUDA graphs, which need a GPU" if needs_gpu else None


def row_names(requested: Sequence[str], setting: Setting) -> list[str]:
    """The rows that these names of rows and groups stand for."""
    names: list[str] = []
    for name in requested:
        if name not in GROUPS and name not in ROWS:
            raise S4Error(
                f"there is no benchmark {name!r}. The groups are {', '.join(GROUPS)} and peers, "
                f"and the rows are {', '.join(ROWS)}"
            )
        names += GROUPS.get(name, [name])
    for name in names:
        if reason := why_unavailable(name, setting):
            raise S4Error(reason)
    return list(dict.fromkeys(names))


def named_setting(device: str, dtype: str, backend: str) -> Setting:
    """From a user's words. What the back end cannot run is refused before any work."""
    chosen = Backend(backend, named_device(device), named_dtype(dtype), None)
    return Setting(chosen.device, chosen.dtype, backend, chosen.int8)


def prepare(name: str, setting: Setting) -> Contest:
    return ROWS[name](name, setting)


def hardware(device: torch.device) -> dict[str, object]:
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{platform.machine()} CPU with {library.instruction_set()}"
    name = machine_of(str(device))
    return {"name": name, "device": kind, "threads": torch.get_num_threads()}


def machine(setting: Setting) -> dict[str, object]:
    return hardware(setting.device) | {
        "dtype": dtype_name(setting.our_dtype),
        "backend": setting.backend,
        "torch": torch.__version__,
        "s4ext": __version__,
    }
