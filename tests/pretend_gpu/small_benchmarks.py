"""Cuts the benchmark's workloads down to what the emulator can do in seconds."""

from dataclasses import replace


def shrink():
    from s4ext import SearchSpace
    from s4ext.bench import contest, operators, suite, workloads

    few = workloads.Sizes(images=4, batches=(2, 4), images_for_many=2, baseline_subnets=2)
    choices = {"embed_dim": (16, 32), "depth": (1, 2), "num_heads": (1, 2), "mlp_ratio": (1, 2)}
    for workload in (workloads.SMALL, workloads.CIFAR):
        family = replace(workload.family, image_size=8, patch_size=4, head_dim=16)
        # In place, since the rows already hold these objects.
        vars(workload).update(space=SearchSpace(family, **choices), on_gpu=few)
    suite._RANDOM_SUBNETS = 6
    operators._FLOPS_TO_TIME["cuda"] = 1
    contest._GEMM_SIZE["cuda"] = 64
