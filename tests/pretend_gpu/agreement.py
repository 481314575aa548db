"""Compares scores from the pretend GPU with those of plain PyTorch on the CPU."""

import json

import torch

import s4ext
from s4ext.pipeline.saved import open_supernet
from tests.pipeline import tiny


def on_the_cpu(network, subnets, split):
    """Plain float32 PyTorch's accuracy, and the share of images that are too close to call."""
    subnets = [s4ext.Subnet(**subnet) for subnet in subnets]
    with torch.no_grad():
        logits = torch.stack([network.eval()(split.images, subnet) for subnet in subnets])
    first, second = logits.topk(2).values.unbind(-1)
    is_close = first - second < 0.02 * logits.abs().amax(-1)
    return (logits.argmax(-1) == split.labels).double().mean(1), is_close.double().mean(1)


def assert_agrees(scores, network, subnets, split):
    expected, too_close = on_the_cpu(network, subnets, split)
    differences = (torch.tensor(scores, dtype=torch.float64) - expected).abs()
    assert (differences <= too_close + 1e-9).all(), f"{scores} differ from the CPU's {expected}"
    assert too_close.mean() <= 0.1, "so many close calls would hide a difference"


def check_run(job, folder):
    """The result of a run that learned, and whose every full score is the CPU's."""
    result = json.loads((folder / "out/result.json").read_text())
    best, data = result["best"], s4ext.load_data(job / "data")
    assert f"{best['params']:,} parameters" in (folder / "out/report.html").read_text()
    scored = [record for record in tiny.journal(folder / "out", "scores") if record["accuracy"]]
    inherited = [record for record in scored if record["weights"].startswith("supernets")]
    assert {record["split"] for record in inherited} == {"val", "test"}
    for record in inherited:
        supernet = open_supernet(folder / "out" / record["weights"], None).supernet
        split = getattr(data, record["split"])
        assert_agrees(record["accuracy"], supernet, record["subnets"], split)
    hits = s4ext.load_model(folder / "out")(data.test.images).argmax(1) == data.test.labels
    assert hits.double().mean() == best["test_accuracy"]
    assert min(best["inherited_accuracy"], best["test_accuracy"]) > 0.7  # Chance is 0.25.
    return result
