"""The folder of a shrink, written by hand: 24 blocks with their own choices, and a third cost."""

import json

import numpy as np

BLOCKS = 24
WHOLE = {
    "embed_dim": 1024,
    "depth": BLOCKS,
    "num_heads": [16] * BLOCKS,
    "mlp_channels": [4096] * BLOCKS,
}
STEPS = {"num_heads": 1, "mlp_channels": 256}
BUDGET = {"params": 150_000_000, "latency": 900}


def _model(name, subnet, params, accuracy, divergence):
    figures = {"accuracy": accuracy, "divergence": divergence}
    test = {"accuracy": accuracy and accuracy - 0.02, "standard_error": accuracy and 0.011}
    return {
        "name": name,
        "subnet": subnet,
        **_costs(params),
        "validation": figures,
        "test": test | {"agreement": 1 - divergence / 3, "divergence": 1.1 * divergence},
    }


def _costs(params):
    return {"params": params, "macs": 200 * params, "latency": params // 170_000}


def _around(subnet):
    lists = {
        name: [[own + k * step for k in (-1, 0, 1) if own + k * step >= 0] for own in subnet[name]]
        for name, step in STEPS.items()
    }
    return {"embed_dim": [896, 960, 1024], "depth": [BLOCKS], **lists}


def _iteration(subnet, random):
    axes = ["embed_dim", "depth", *(f"{name}.{b}" for name in STEPS for b in range(BLOCKS))]
    gradient = dict(zip(axes, random.normal(0.01, 0.02, len(axes)).tolist(), strict=True))
    preferred = {axis: int(np.sign(gain)) * (axis != "depth") for axis, gain in gradient.items()}
    return {
        "space": _around(subnet),
        "share_within": 0.4,
        "gradient": gradient,
        "standard_error": dict.fromkeys(axes, 0.004),
        "direction": {
            a: step * (abs(gradient[a]) > 0.01) * ("." in a) for a, step in preferred.items()
        },
        "preferred": preferred,
        "reason": f"Moved for reason <{random.integers(1000)}>.",
        "stop_reason": None,
        "cosine": None,
        "confidence": 0.3,
        "blocked": [],
        "ruled_out": [],
        "survey": None,
    }


def result(has_labels=True, delivered="searched"):
    random, iterations = np.random.default_rng(0), []
    subnet = WHOLE | {"embed_dim": 960}
    subnet |= {
        name: (step * random.integers(3, 13, BLOCKS)).tolist() for name, step in STEPS.items()
    }
    for _ in range(3):
        iterations.append(_iteration(subnet, random))
        move = iterations[-1]["direction"]
        subnet |= {
            name: [own + step * move[f"{name}.{b}"] for b, own in enumerate(subnet[name])]
            for name, step in STEPS.items()
        }
    first = WHOLE | {"depth": 11, "num_heads": [16] * 11, "mlp_channels": [4096] * 11}
    even = WHOLE | {"num_heads": [8] * BLOCKS, "mlp_channels": [1984] * BLOCKS}

    def share(accuracy):
        return accuracy if has_labels else None

    comparison = [
        _model(name, own, params, share(accuracy), divergence) | {"delivered": name == delivered}
        for name, own, params, accuracy, divergence in [
            ("original", WHOLE, 300_000_000, 0.86, 0.0),
            ("first blocks", first, 140_000_000, 0.41, 2.1),
            ("even cut", even, 148_000_000, 0.55, 1.4),
            ("searched", subnet, 149_500_000, 0.79, 0.35),
        ]
    ]
    best = next(each for each in comparison if each["delivered"])
    history = [
        {"subnet": subnet, "score": score, **_costs(params)}
        for params, score in [(141_000_000, -0.9), (146_000_000, -1.0), (149_500_000, -0.6)]
    ]
    return {
        "format": 1,
        "command": "shrink",
        "model": "someone/<large>",
        "budget": BUDGET,
        "metric": "divergence",
        "images": {"train": 2000, "val": 1000, "test": 1500},
        "class_names": ["cat", "dog"] if has_labels else [],
        "best": {name: best[name] for name in ("subnet", "params", "macs", "latency")},
        "method": "s4",
        "iterations": iterations,
        "reached": _around(subnet),
        "fits": True,
        "search": {
            "exhaustive": False,
            "generations": [{"dropped": 4}],
            "history": history,
            "pareto": history[::2],
        },
        "comparison": comparison,
        "finish": [
            {"name": name, "validation": {"accuracy": share(own), "divergence": far}, "kept": kept}
            for name, own, far, kept in [
                ("closed form", 0.72, 0.6, True),
                ("refitted in sequence", 0.61, 1.2, False),
                ("distilled", 0.79, 0.35, True),
            ]
        ],
        "curve": [
            {**_costs(params), "accuracy": share(accuracy), "divergence": divergence}
            for params, accuracy, divergence in [
                (225_000_000, 0.84, 0.1),
                (75_000_000, 0.3, 2.5),
                (150_000_000, 0.72, 0.6),
            ]
        ],
        "timings": {
            "statistics": {"seconds": 30, "share": 0.25},
            "finish": {"seconds": 90, "share": 0.75},
        },
    }


def write(folder, result):
    header = {
        "kind": "s4ext-run",
        "format": 3,
        "command": "shrink",
        "version": "0.1.0",
        "device": "cpu",
    }
    header |= {"images": result["images"], "budget": BUDGET, "metric": "divergence"}
    header["config"] = {"data": "photos", "budget": {"params": "50%"}}
    (folder / "journal.jsonl").write_text(json.dumps(header) + "\n")
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "model.safetensors").touch()
    return folder
