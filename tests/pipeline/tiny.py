"""A job that takes about a second."""

import json

import numpy as np

from s4ext.cli.options import load_settings
from s4ext.pipeline.job import run_job
from s4ext.pipeline.progress import Progress
from tests.data.parquet_files import noise, write_split

CONFIG = """\
device: cpu
family: {name: vit, image_size: 8, patch_size: 4, head_dim: 8}
space: {embed_dim: [8, 16, 24], depth: [1, 2, 3], num_heads: [1, 2], mlp_ratio: [1, 2]}
budget: {params: 4.5k}
explore: {iterations: 2, samples: 10, survey: 5, warm_start: false}
train: {epochs: 2, batch_size: 32, lr: 1e-2}
search: {generations: 2, population: 8, parents: 2}
retrain: {epochs: 4, batch_size: 32, lr: 1e-2, finetune: false}
evaluate: {dtype: fp32}
"""
CLASS_NAMES = ("[red]", "grün", ":blue_heart:")
IMAGES = {"train": 192, "val": 256, "test": 100}


class Listener(Progress):
    """Notes what was worked on, and what was said."""

    def __init__(self):
        self.tasks, self.lines = set(), []

    def advance(self, task, done=0, total=None):
        self.tasks.add(task)

    def say(self, line):
        self.lines.append(" ".join(line.split()))

    @property
    def trained(self):
        return sorted(task for task in self.tasks if "supernet" in task or "winner" in task)


class InterruptAt(Listener):
    def __init__(self, task, done):
        super().__init__()
        self.point = task, done

    def advance(self, task, done=0, total=None):
        if (task, done) == self.point:
            raise KeyboardInterrupt


def write_job(folder, seed=0):
    """`tiny.yaml` and its `data`: noise that is a little brighter in the channel of its class."""
    for number, (split, count) in enumerate(IMAGES.items()):
        labels = np.arange(count) % 3
        tint = 22 * np.eye(3, dtype=np.uint8)[labels][:, None, None]
        images = noise(count, seed=3 * seed + number) // 2 + tint
        write_split(folder / f"data/{split}.parquet", images, labels, CLASS_NAMES)
    (folder / "tiny.yaml").write_text(CONFIG)
    return folder


def run(job, out, *overrides, progress=None):
    flags = {"data": str(job / "data")}
    settings = load_settings(str(job / "tiny.yaml"), list(overrides), flags, {})
    return run_job(settings, out, progress or Progress())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".s4ext.lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def checkpoint(folder):
    (path,) = folder.glob("store/*/*/checkpoint.safetensors")
    return path


def journal(folder, kind=None):
    _, *records = map(json.loads, (folder / "journal.jsonl").read_text().splitlines())
    return [record for record in records if kind in (None, record["kind"])]


def journal_keys(folder):
    return [record["key"] for record in journal(folder)]


def untimed(result):
    return {key: value for key, value in result.items() if key != "timings"}


def outcome(folder):
    """The result, and each file that holds no timing."""
    files = contents(folder / "out")
    result = untimed(json.loads(files["result.json"]))
    timed = ("result.json", "journal.jsonl", "report.html", "record.json")
    return result, {name: None if name.endswith(timed) else held for name, held in files.items()}
