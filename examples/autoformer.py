"""Score an AutoFormer supernet on labelled images, and search it within a budget.

python examples/autoformer.py supernet-tiny.pth supernet-T.yaml imagenet/ --params 6M
"""

import argparse

import s4ext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("yaml")
    parser.add_argument("data", help="images of the checkpoint's classes")
    parser.add_argument("--params", required=True, help="the budget, such as 6M")
    parser.add_argument("--generations", type=int, default=20)
    parser.add_argument("--population", type=int, default=50)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", default="found")
    options = parser.parse_args()

    supernet = s4ext.Supernet.from_autoformer(options.checkpoint, options.yaml).to(options.device)
    space, family = supernet.space, supernet.family
    data = s4ext.load_data(options.data, preprocessing=supernet.preprocessing)

    evaluator = s4ext.Evaluator(supernet)
    with evaluator.frozen():
        score = evaluator.scorer(data.val)
        ends = [space.smallest, space.largest]
        for subnet, accuracy in zip(ends, score(ends), strict=True):
            print(f"{subnet}: {accuracy:.1%}")
        budget = s4ext.Budget(params=options.params)
        result = s4ext.evolve(space, budget, score, options.generations, options.population)

    supernet.extract(result.best).save(options.out)
    print(f"Best: {result.best}")
    print(f"Parameters: {family.count_params(result.best).item()}")
    print(f"Validation accuracy: {result.score:.1%}")


if __name__ == "__main__":
    main()
