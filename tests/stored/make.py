"""Writes the folder of a new format version: `python -m tests.stored.make format-2`.

The folders of earlier versions never change. They stand for what users have on their disks.
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import torch

import s4ext
from s4ext.cli import main
from s4ext.config.reading import read_settings
from s4ext.pipeline.job import run_job
from tests.pipeline.tiny import InterruptAt

CONFIG = """\
data: data.npz
device: cpu
family: {name: vit, image_size: 4, patch_size: 2, head_dim: 4}
space: {embed_dim: [4, 8], depth: [1, 2], num_heads: [1, 2], mlp_ratio: 1}
budget: {params: 900}
explore: {iterations: 1, samples: 2, survey: 3}
train: {epochs: 3, batch_size: 16, lr: 3e-2}
search: {generations: 1, population: 3}
retrain: {epochs: 3, batch_size: 16, lr: 3e-2}
evaluate: {dtype: fp32}
"""


def write_data():
    arrays, generator = {}, np.random.default_rng(0)
    for split, count in {"train": 64, "val": 30, "test": 12}.items():
        labels = np.arange(count) % 3
        noise = generator.integers(128, size=(count, 4, 4, 3), dtype=np.uint8)
        arrays[f"x_{split}"] = noise + 90 * np.eye(3, dtype=np.uint8)[labels][:, None, None]
        arrays[f"y_{split}"] = labels
    np.savez_compressed("data.npz", **arrays)


def command(*arguments):
    try:
        main(list(arguments))
    except SystemExit as exit:
        assert not exit.code


def logits():
    images, supernet = s4ext.load_data("data.npz").test.images, s4ext.Supernet.load("trained")
    with torch.no_grad():
        return {
            "model": s4ext.load_model("finished")(images).tolist(),
            "supernet": supernet(images, supernet.space.largest).tolist(),
        }


def make():
    write_data()
    Path("config.yaml").write_text(CONFIG)
    command("run", "config.yaml", "--out", "finished")
    command("train", "config.yaml", "--out", "trained")
    command("export", "finished", "--out", "exported", "--format", "safetensors")
    with contextlib.suppress(KeyboardInterrupt):
        cut = InterruptAt("Retrain the winner", 6)
        run_job(read_settings("config.yaml"), Path("unfinished"), cut)
    Path("logits.json").write_text(json.dumps(logits()) + "\n")
    for path in [*Path().rglob(".s4ext.lock"), *Path().rglob("report.html")]:
        path.unlink()
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json*")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir()
    with contextlib.chdir(folder):
        make()
