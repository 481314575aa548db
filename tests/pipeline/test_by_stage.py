import json

import torch

import s4ext
from tests.pipeline.tiny import run, write_job

BY_STAGE = """\
device: cpu
family: {name: swin, image_size: 12, by_stage: true, head_dim: 4}
space:
  embed_dim: [4, 6]
  depth: [[1, 2], [1, 2], 1, 1]
  num_heads: [[1, 2], [1, 2], [1, 2], 2]
  mlp_ratio: [[1, 2], [1, 2], [1, 2], 1]
  window_size: [[2, 3], 2, 1, 1]
budget: {params: 9k}
explore: {iterations: 1, samples: 4, survey: 3}
train: {epochs: 2, batch_size: 64, lr: 1e-2}
search: {generations: 2, population: 4, parents: 2}
retrain: {epochs: 3, batch_size: 64, lr: 1e-2}
evaluate: {dtype: fp32}
"""


def test_a_run_moves_searches_and_reports_by_stage(command, tmp_path):
    config, out = write_job(tmp_path) / "tiny.yaml", tmp_path / "out"
    config.write_text(BY_STAGE)
    result = run(tmp_path, out)
    (iteration,) = result["iterations"]
    assert {"depth.1", "window_size.0"} < iteration["gradient"].keys()
    assert " stage" in iteration["reason"] and "block" not in iteration["reason"]

    model = s4ext.load_model(out)
    assert model.subnet == s4ext.Subnet.from_dict(result["best"]["subnet"])
    assert sum(map(torch.numel, model.parameters())) == result["best"]["params"] <= 9000

    assert command("report", str(out))[0] == 0
    page = (out / "report.html").read_text()
    assert "The model by stage" in page and "depth by stage" in page and "by block" not in page
    shown = json.loads(command("space", str(config), "--json")[1])
    assert shown["dimensions"]["depth"] == "stage"
    assert "depth up in stage 1" in command("space", str(config))[1]
