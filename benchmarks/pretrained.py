"""What ordering gains: a pretrained ViT's subnets, untrained, on images of its own classes.

python -m benchmarks.pretrained DATA
"""

from __future__ import annotations

import argparse

import torch
from transformers import AutoModelForImageClassification

import s4ext

MODEL = "google/vit-base-patch16-224"
SUBNETS = [s4ext.Subnet(768, *sizes) for sizes in ((12, 10, 3.5), (11, 10, 3.5), (12, 8, 3))]
CHOICES = {"depth": [10, 11, 12], "num_heads": [8, 10, 12], "mlp_ratio": [3, 3.5, 4]}
ORDERING_IMAGES, COMPARED_IMAGES = 32, 4


@torch.no_grad()
def largest_difference(supernet: s4ext.Supernet, images: torch.Tensor) -> float:
    """Between the fp32 logits of the largest subnet, on the kernels, and those of transformers."""
    original = AutoModelForImageClassification.from_pretrained(MODEL)
    evaluator = s4ext.Evaluator(supernet, torch.float32, "native")
    ours = evaluator.logits(supernet.space.largest, images)[0]
    return float((ours - original(supernet.preprocessing(images)).logits).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="ImageNet images: a folder that load_data finds a test in")
    parser.add_argument("--images", type=int, default=200, help="how many to score")
    options = parser.parse_args()

    pretrained = s4ext.Pretrained(MODEL)
    space = pretrained.space(None, None, **CHOICES)
    test = s4ext.load_data(options.data, preprocessing=pretrained.preprocessing).test
    if options.images + ORDERING_IMAGES > len(test):
        parser.error(f"{len(test)} images are too few to keep {ORDERING_IMAGES} apart")
    scored = test.read(slice(options.images))
    apart, _ = test.read(slice(-ORDERING_IMAGES, None))

    for subnet in [*SUBNETS, space.largest]:
        print(f"{subnet}: {space.family.count_params(subnet).item():,} parameters")
    for name, images in (("unordered", None), ("default", None), ("given images", apart)):
        supernet = pretrained.supernet(space, order=name != "unordered", images=images)
        subnets = [*SUBNETS, space.largest] if name == "default" else SUBNETS
        accuracies = s4ext.Evaluator(supernet, torch.bfloat16, "native").accuracy(subnets, scored)
        print(f"{name:>12}:", *(f"{accuracy:6.1%}" for accuracy in accuracies), flush=True)
    difference = largest_difference(supernet, scored[0][:COMPARED_IMAGES])
    print(f"The largest subnet's logits are within {difference:.1e} of the original's.")


if __name__ == "__main__":
    main()
