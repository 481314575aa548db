"""An Optuna study over a supernet's subnets. Needs `pip install optuna`.

Trials are asked for in batches, since subnets that are scored in one call share their work.
"""

import argparse

import optuna
import torch

import s4ext


def suggest(trial: optuna.Trial, space: s4ext.SearchSpace) -> s4ext.Subnet:
    def choose(dimension: str, suffix: str = "") -> int:
        return trial.suggest_categorical(dimension + suffix, space.choices[dimension])

    depth = choose("depth")
    return s4ext.Subnet(
        embed_dim=choose("embed_dim"),
        depth=depth,
        num_heads=[choose("num_heads", f".{block}") for block in range(depth)],
        mlp_ratio=[choose("mlp_ratio", f".{block}") for block in range(depth)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batches", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=16, help="trials to score in one call")
    parser.add_argument("--max-params", type=int, default=30_000)
    options = parser.parse_args()

    torch.manual_seed(0)
    data = s4ext.load_data("builtin:demo")
    family = s4ext.ViT(image_size=28, patch_size=7, in_chans=1, num_classes=10, head_dim=16)
    space = s4ext.SearchSpace(
        family, embed_dim=[32, 48], depth=[1, 2, 3], num_heads=[1, 2, 3], mlp_ratio=[1, 2, 3]
    )
    supernet = s4ext.Supernet(space)
    s4ext.train(supernet, data.train, epochs=options.epochs, seed=0)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # The constant liar keeps the trials of one batch from all making the same guess.
    sampler = optuna.samplers.TPESampler(seed=0, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    evaluator = s4ext.Evaluator(supernet)
    with evaluator.frozen():
        for _ in range(options.batches):
            trials, subnets = [], []
            for trial in (study.ask() for _ in range(options.batch_size)):
                subnet = suggest(trial, space)
                trial.set_user_attr("subnet", subnet.to_dict())
                if family.count_params(subnet).item() > options.max_params:
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                else:
                    trials.append(trial)
                    subnets.append(subnet)
            for trial, accuracy in zip(trials, evaluator.accuracy(subnets, data.val), strict=True):
                study.tell(trial, accuracy)

    best = s4ext.Subnet.from_dict(study.best_trial.user_attrs["subnet"])
    print(f"Best of {len(study.trials)} trials: {best}")
    print(f"Parameters: {family.count_params(best).item()}")
    print(f"Validation accuracy: {study.best_value:.1%}")
    print(f"Test accuracy: {evaluator.accuracy(best, data.test).item():.1%}")


if __name__ == "__main__":
    main()
