"""A family with dimensions and a cost of its own goes from a config to a report and an export.

The family uses only names that docs/extending.md shows.
"""

import csv
from dataclasses import dataclass
from functools import partial
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.cli import main
from s4ext.families import FAMILIES, Family
from s4ext.families.mlp import Mlp
from s4ext.families.step import Step, layer_shapes
from s4ext.space import Decision
from tests.data.parquet_files import write_split


@dataclass(frozen=True)
class Dense(Step):
    name: str
    inputs: int
    outputs: int

    def shapes(self):
        return layer_shapes(self.name, self.outputs, self.inputs)

    @property
    def macs(self):
        return self.inputs * self.outputs

    @property
    def output_elements(self):
        return self.outputs

    def run(self, ops, weights, x):
        is_head = self.name == "head"
        y = ops.linear(x.flatten(1), weights.layer(self.name), self.outputs, out_fp32=is_head)
        return y if is_head else y[:, None]


with mock.patch.dict(FAMILIES):

    @dataclass(frozen=True, kw_only=True)
    class Funnel(Family):
        """Two stages of two blocks. A block is two MLPs: of `neck` channels, and of `fan`."""

        name: ClassVar[str] = "funnel"
        dimensions: ClassVar = (
            s4ext.Dimension("stream", "network"),
            s4ext.Dimension("neck", "stage"),
            s4ext.Dimension("fan", "block"),
        )
        costs: ClassVar = ("params", "macs", "traffic")
        image_size: int = 8
        in_chans: int = 3
        num_classes: int = 3

        def layout(self, stream):
            def mlp(name, channels):
                return Mlp(name, 1, stream, channels, 1e-6)

            steps = [Dense("stem", self.in_chans * self.image_size**2, stream)]
            for block in range(4):
                steps.append(Decision("neck", block // 2, partial(mlp, f"necks.{block}")))
                steps.append(Decision("fan", block, partial(mlp, f"fans.{block}")))
            return [*steps, Dense("head", stream, self.num_classes)]

        def cost(self, step, name):
            if name == "traffic":
                return step.size if isinstance(step, Mlp) else step.outputs
            return super().cost(step, name)


CONFIG = """\
device: cpu
family: {name: funnel}
space:
  stream: [8, 12, 16]
  neck: [2, 4, 6]
  fan: [[4, 8], [4, 8, 12], 8, [8, 16]]
budget: {params: 5k, traffic: 64}
explore: {iterations: 2, samples: 10, survey: 5}
train: {epochs: 3, batch_size: 32, lr: 1e-2}
search: {generations: 2, population: 8, parents: 2}
retrain: {epochs: 4, batch_size: 32, lr: 1e-2}
evaluate: {dtype: fp32}
"""


def by_hand(weights, images):
    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = linear("stem", images.flatten(1))
    for name in (f"{kind}.{block}" for block in range(4) for kind in ("necks", "fans")):
        norm = weights[f"{name}.norm2.weight"], weights[f"{name}.norm2.bias"]
        hidden = F.gelu(linear(f"{name}.mlp.fc1", F.layer_norm(x, x.shape[1:], *norm, 1e-6)))
        x = x + linear(f"{name}.mlp.fc2", hidden)
    return linear("head", x)


def test_from_config_to_report_and_export(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(FAMILIES, "funnel", Funnel)
    monkeypatch.chdir(tmp_path)
    labels = torch.arange(600) % 3
    noise = torch.randint(128, (600, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    images = (noise + 20 * torch.eye(3)[labels, :, None, None]).byte()
    (tmp_path / "funnel.yaml").write_text(CONFIG)
    for i, split in enumerate(["train", "val", "test"]):
        part = slice(200 * i, 200 * i + 200)
        pixels = images[part].permute(0, 2, 3, 1).numpy()
        write_split(tmp_path / f"data/{split}.parquet", pixels, labels[part].numpy(), list("rgb"))
    result = s4ext.run("funnel.yaml", data="data", out="run")

    best, model = s4ext.Subnet.from_dict(result["best"]["subnet"]), s4ext.load_model("run")
    weights = model.state_dict()
    assert model.subnet == best and (len(best.neck), len(best.fan)) == (2, 4)
    for block in range(4):
        assert weights[f"necks.{block}.mlp.fc1.weight"].shape == (
            best.neck[block // 2],
            best.stream,
        )
        assert weights[f"fans.{block}.mlp.fc1.weight"].shape == (best.fan[block], best.stream)
    assert result["best"]["params"] == sum(p.numel() for p in model.parameters()) <= 5000
    assert result["best"]["traffic"] == best.stream + 2 * sum(best.neck) + sum(best.fan) + 3 <= 64
    gradient = result["iterations"][0]["gradient"]
    assert list(gradient)[:3] == ["stream", "neck", "fan.0"] and any(gradient.values())

    page = (tmp_path / "run/report.html").read_text()
    assert all(word in page for word in ("stream", "neck", "fan", "traffic"))
    assert "embed_dim" not in page and "mlp_ratio" not in page

    program = torch.export.load(s4ext.export_model(model, "exported", "pt2")["pt2"]).module()
    logits = program(images)
    torch.testing.assert_close(logits, by_hand(weights, model.preprocessing(images)))
    assert (logits.argmax(1) == labels).float().mean() > 0.6

    def printed(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(list(arguments))
        return capsys.readouterr().out

    assert "traffic" in printed("space", "funnel.yaml", "--data=data")
    table = printed("evaluate", "run", "--random=3", "--data=data", "--csv")
    rows = list(csv.DictReader(table.splitlines()))
    assert [(len(row["neck"].split()), len(row["fan"].split())) for row in rows] == [(2, 4)] * 3
