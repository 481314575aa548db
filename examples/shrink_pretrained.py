"""Shrink a pretrained ViT to a budget, on a folder that has a subfolder of images for each class.

python examples/shrink_pretrained.py google/vit-base-patch16-224 photos/ --params 60M
"""

import argparse
import math
from dataclasses import replace

import torch

import s4ext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a folder, of timm or Hugging Face")
    parser.add_argument("data")
    parser.add_argument("--params", required=True, help="the budget, such as 60M")
    parser.add_argument("--image-size", type=int, help="by default the model's own")
    parser.add_argument("--epochs", type=int, help="by default enough for the number of images")
    parser.add_argument("--flip", action="store_true", help="mirror at random, for photographs")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--generations", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", default="shrunk")
    options = parser.parse_args()

    torch.manual_seed(0)
    pretrained = s4ext.Pretrained(options.model)
    size = options.image_size or pretrained.preprocessing.image_size
    preprocessing = replace(pretrained.preprocessing, image_size=size)
    data = s4ext.load_data(options.data, preprocessing=preprocessing)
    full, shares = pretrained.limits, (0.5, 0.75, 1)
    space = pretrained.space(
        num_classes=len(data.class_names),
        image_size=size,
        depth={math.ceil(share * full["depth"]) for share in shares[1:]},
        num_heads={math.ceil(share * full["num_heads"]) for share in shares},
        mlp_ratio=[share * full["mlp_ratio"] for share in shares],
    )
    budget = s4ext.Budget(params=options.params, rule="smallest")
    space.check_legal(budget)

    supernet = pretrained.supernet(space, data.class_names, images=data.train).to(options.device)
    s4ext.train(supernet, data.train, epochs=options.epochs, lr=options.lr, flip=options.flip)
    evaluator = s4ext.Evaluator(supernet)
    with evaluator.frozen():
        best = s4ext.evolve(space, budget, evaluator.scorer(data.val), options.generations).best
        subnets = [space.largest, best]
        accuracies = evaluator.accuracy(subnets, data.test)

    supernet.extract(best).save(options.out)
    print(f"Best: {best}")
    for name, subnet, accuracy in zip(("Full", "Shrunk"), subnets, accuracies, strict=True):
        params = space.family.count_params(subnet).item()
        print(f"{name}: {params} parameters, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
