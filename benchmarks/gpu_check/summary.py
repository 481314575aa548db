"""The headline figures from the steps' results, and their place beside the aims."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu_check.steps import Results

AIMS = {"eager": 2.0, "compiled": 1.3, "share_of_matrix_rate": 0.6}
"""For an H100 in bf16, on `small-random`."""
_BASELINES = {"eager": "eager", "compiled": "compiled", "graphed": "CUDA-graph"}
_CONTENDERS = ("native", "triton", "torch")
# Rounding to 16 bits turns a few close calls. A faulty kernel turns far more.
_ALLOWED_SHARE, _ALLOWED_IMAGES = 0.01, 2
_ROUGHNESS = {"native": 1, "auto": 1, "int8": 2}


def _against_cpu(scores: dict[str, Any], on_cpu: dict[str, Any], roughness: int) -> dict[str, Any]:
    pairs = zip(scores["subnets"], on_cpu["subnets"], strict=True)
    largest = max(abs(ours["accuracy"] - theirs["accuracy"]) for ours, theirs in pairs)
    allowed = roughness * max(_ALLOWED_SHARE, _ALLOWED_IMAGES / scores["images"])
    return {
        "backend": scores["backend"],
        "largest_difference": largest,
        "allowed": allowed,
        "agree": round(largest - allowed, 9) <= 0,
    }


def summarise(results: Results) -> dict[str, Any]:
    """A figure whose step did not pass is None, or absent from its table."""
    figures = {name: result["figures"] for name, result in results.items() if "figures" in result}
    rows = {
        name[len("bench-") :]: own["rows"][0] for name, own in figures.items() if "bench-" in name
    }
    headline, job = rows.get("eager", {}), figures.get("job")
    return {
        "job": job
        and {
            "backend": job["backend"],
            "test_accuracy": (job["best"] or {}).get("test_accuracy"),
            "seconds": results["job"]["seconds"],
        },
        "against_cpu": {
            name: _against_cpu(figures[f"scores-{name}"], figures["scores-cpu"], roughness)
            for name, roughness in _ROUGHNESS.items()
            if {f"scores-{name}", "scores-cpu"} <= figures.keys()
        },
        "subnet_images_per_second": headline.get("rate"),
        "ratios": {name: rows.get(name, {}).get("ratio") for name in _BASELINES},
        "share_of_matrix_rate": headline.get("share_of_product"),
        "matrix_gflops": headline.get("product_gflops"),
        "rates_alone": {name: rows[name]["rate"] for name in _CONTENDERS if name in rows},
        "int8_over_native": rows["int8"]["rate"] / rows["native"]["rate"]
        if {"int8", "native"} <= rows.keys()
        else None,
        "shapes": figures.get("shapes", {}).get("shapes", []),
        "aims": AIMS,
    }


def _line(label: str, value: float | None, form: str, aim: float | None = None) -> str:
    shown = "not measured" if value is None else form.format(value)
    verdict = "" if value is None or aim is None else ": met" if value >= aim else ": MISSED"
    return f"{label:42}{shown:>14}" + ("" if aim is None else f"   aim {form.format(aim)}{verdict}")


def _speed_lines(summary: dict[str, Any]) -> Iterator[str]:
    yield "small-random under auto, beside the aims for an H100 in bf16"
    yield _line("  subnet-images a second", summary["subnet_images_per_second"], "{:,.0f}")
    for name, word in _BASELINES.items():
        yield _line(f"  over {word} PyTorch", summary["ratios"][name], "{:.2f}x", AIMS.get(name))
    share = "share_of_matrix_rate"
    yield _line("  share of the card's matrix rate", summary[share], "{:.0%}", AIMS[share])
    yield _line("  that rate, in GFLOP/s", summary["matrix_gflops"], "{:,.0f}")
    for name, rate in summary["rates_alone"].items():
        yield _line(f"  subnet-images a second on {name} alone", rate, "{:,.0f}")
    yield _line("  native in int8, over native in 16 bits", summary["int8_over_native"], "{:.2f}x")


def _shape_lines(shapes: list[dict[str, Any]]) -> Iterator[str]:
    by_operator = defaultdict(list)
    for row in shapes:
        by_operator[row["shape"].split()[0]].append(row)
    names = [n for n in _CONTENDERS if any(n in row["seconds"] | row["faults"] for row in shapes)]

    def cell(name: str, rows: list[dict[str, Any]]) -> str:
        if any(name in row["faults"] for row in rows):
            return "FAILED"
        times = [row["seconds"][name] for row in rows if name in row["seconds"]]
        wins = Counter(row["fastest"] for row in rows)[name]
        return f"{1e6 * sum(times) / len(times):,.0f} ({wins})" if times else "-"

    yield "Microseconds a call, as the mean over shapes, and (the shapes won)"
    yield f"{'':24}" + "".join(f"{name:>16}" for name in names)
    for operator, rows in by_operator.items():
        label = f"  {operator}, {len(rows)} shapes"
        yield f"{label:24}" + "".join(f"{cell(name, rows):>16}" for name in names)


def _job_lines(summary: dict[str, Any]) -> Iterator[str]:
    job = summary["job"] or {}
    yield "The main job" + (f", on {job['backend']} in {job['seconds']:.0f} s" if job else "")
    yield _line("  test accuracy", job.get("test_accuracy"), "{:.2%}")
    for name, scores in summary["against_cpu"].items():
        verdict = "agree" if scores["agree"] else "DISAGREE"
        line = _line(
            f"  {name} scores, at most from the CPU's", scores["largest_difference"], "{:.2%}"
        )
        yield f"{line}   {scores['allowed']:.2%} allowed: {verdict}"


def summary_text(report: dict[str, Any]) -> str:
    summary, unfinished = report["summary"], defaultdict(list)
    for name, result in report["steps"].items():
        if result["outcome"] != "passed":
            unfinished[result["outcome"]].append(name)
    return "\n".join(
        [
            report["gpu"],
            *_job_lines(summary),
            *_speed_lines(summary),
            *(_shape_lines(summary["shapes"]) if summary["shapes"] else ()),
            *(f"{outcome}: {', '.join(names)}" for outcome, names in unfinished.items()),
        ]
    )
