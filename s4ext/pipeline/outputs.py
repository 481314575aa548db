"""Measures a subnet from its outputs, so that one pass gives every figure."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data.split import Split
from s4ext.errors import S4Error
from s4ext.evaluation import ClassAccuracy, Evaluator, metrics
from s4ext.families import Family
from s4ext.pipeline.files import Record
from s4ext.pipeline.scores import figures
from s4ext.ranks import Ranks
from s4ext.space import Subnet, count

_IMAGES_AT_ONCE = 2048
FIGURES = ("accuracy", "standard_error", "loss", "agreement", "divergence")


Outputs = Callable[[slice], Tensor]
"""Gives [images, outputs], on the CPU, for a part of some images."""


def outputs_of(ranks: Ranks, evaluator: Evaluator, subnet: Subnet, images: Split) -> Outputs:
    """The ranks divide the images."""

    def outputs(part: slice) -> Tensor:
        some = images.take(part)
        with ranks.together():
            own = evaluator.logits(subnet, some.take(ranks.share(len(some))))[0].cpu()
            if not own.isfinite().all():
                raise S4Error("the model gives NaN or infinity on these images")
        return torch.cat(ranks.gathered(own))

    return outputs


def parts(images: Split) -> list[slice]:
    """They bound the memory that outputs take."""
    starts = range(0, len(images), _IMAGES_AT_ONCE)
    return [slice(start, min(start + _IMAGES_AT_ONCE, len(images))) for start in starts]


def sizes_of(family: Family, subnet: Subnet) -> Record:
    costs = {name: int(count(family, subnet, name)) for name in ("params", "macs")}
    return {"subnet": subnet.to_dict(), **costs}


def measured(family: Family, images: Split, of: Outputs, reference: Outputs | None) -> Record:
    """`FIGURES`, each None where it does not apply, and with labels those by class."""
    correct, sums = torch.zeros(family.num_classes, dtype=torch.int64), dict[str, float]()
    for part in parts(images):
        outputs, labels, own = of(part), images.labels[part], {}
        if images.class_names:
            correct += labels[outputs.argmax(1) == labels].bincount(minlength=len(correct))
            own["loss"] = F.cross_entropy(outputs, labels, reduction="none")
        if reference:
            aim = outputs if reference is of else reference(part)
            own["divergence"] = metrics.divergence(aim, family.outputs_features).of(outputs, aim)
            if not family.outputs_features:
                own["agreement"] = outputs.argmax(1) == aim.argmax(1)
        sums = {name: sums.get(name, 0) + float(each.double().sum()) for name, each in own.items()}
    found = dict.fromkeys(FIGURES) | {name: total / len(images) for name, total in sums.items()}
    if not images.class_names:
        return found
    totals = images.labels.bincount(minlength=len(correct))
    return found | figures(ClassAccuracy(correct[None].numpy(), totals.numpy()))
