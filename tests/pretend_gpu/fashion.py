"""A small job on real images, and a way to run `s4ext` on the pretend GPU."""

import json
import os
from dataclasses import dataclass
from functools import partial

from PIL import Image

from s4ext.cli import main
from s4ext.data.demo import CLASS_NAMES, demo_splits
from tests import pretend_gpu
from tests.pipeline.processes import Process

CLASSES = ("Trouser", "Pullover", "Sneaker", "Bag")
IMAGES_A_CLASS = {"train": 64, "val": 10, "test": 10}
CONFIG = """\
family: {name: vit, image_size: 28, patch_size: 14, head_dim: 16}
space: {embed_dim: [16, 32], depth: [1, 2], num_heads: [1, 2], mlp_ratio: [1, 2]}
budget: {params: 20k}
explore: {iterations: 1, samples: 4, survey: 2}
train: {epochs: 4, batch_size: 32, lr: 5e-3}
search: {generations: 1, population: 4, parents: 2}
retrain: {epochs: 4, batch_size: 32, lr: 5e-3}
"""


def write_job(folder):
    """`job.yaml`, and `data` with a folder of PNG files for each split and class."""
    source = demo_splits()["train"]
    for name in CLASSES:
        images = iter(source.images[source.labels == CLASS_NAMES.index(name), 0].numpy())
        for split, count in IMAGES_A_CLASS.items():
            (place := folder / "data" / split / name).mkdir(parents=True)
            for number in range(count):
                Image.fromarray(next(images)).save(place / f"{number}.png")
    (folder / "job.yaml").write_text(CONFIG)
    return folder


@dataclass
class Ended:
    status: int
    output: str
    """Both streams."""
    calls: list[dict]
    """The native calls of the command's own process."""
    probed: list[dict]
    """Those of its children."""

    def json(self):
        assert self.status == 0, self.output
        lines = self.output.splitlines()
        return json.loads("\n".join(lines[lines.index("{") :]))


def _prepare(then):
    pretend_gpu.install()
    if then:
        then()


def s4ext(folder, *arguments, prepare=None, bugs=None):
    """Runs the command in `folder`, which has a cache of its own, after `prepare()`."""
    log = folder / "calls.jsonl"
    log.unlink(missing_ok=True)
    environment = pretend_gpu.environment(log, bugs) | {
        "S4EXT_DATA_CACHE": os.fspath(folder / "cache"),
        "COLUMNS": "1000",
    }
    work = partial(main, list(map(str, arguments)))
    process = Process(work, folder, partial(_prepare, prepare), environment)
    ended = process.wait()
    calls, own = pretend_gpu.native_calls(log), process.process.pid
    probed = [call for call in calls if call["process"] != own]
    return Ended(*ended, [call for call in calls if call["process"] == own], probed)


def kernels(calls):
    """The kinds that these calls launched, such as "gemm"."""
    return {name.partition("_kernel")[0] for call in calls for name in call["kernels"]}


def run(job, folder, *more, **options):
    """The job with `--device cuda`, into `out`."""
    arguments = ["run", job / "job.yaml", "--data", job / "data", "--out", "out"]
    return s4ext(folder, *arguments, "--device", "cuda", *more, **options)
