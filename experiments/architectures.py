"""Count the transformer architectures of timm that s4ext reads, and check each against timm.

python -m experiments.architectures

Nothing is downloaded. Each architecture is judged at its full size, with no weights. One that is
accepted is then built shallow and narrow with random weights, saved, and read back from its files.
"""

import re
import sys
import tempfile
from collections import defaultdict
from typing import Any

import timm
import torch
from timm.models import save_for_hf

import s4ext
from s4ext.pretrained import timm_reader

PATTERNS = ["vit_*", "deit*", "beit*", "eva*", "swin*"]
TOLERANCE = 1e-4


def architectures() -> list[str]:
    """Those for which timm publishes weights."""
    return sorted({name.partition(".")[0] for name in timm.list_models(PATTERNS, pretrained=True)})


@torch.no_grad()
def logit_error(name: str) -> float:
    """The largest difference from the logits of timm. Raises `S4Error` if it is refused."""
    architecture = timm_reader.named(name)
    options: dict[str, Any] = {"embed_dim": 8 * architecture.heads, "num_classes": 10}
    if isinstance(architecture.family, s4ext.Swin):
        options["depths"] = (2, 2, 2, 2)
    else:
        options |= {"depth": 2, "patch_size": 4, "img_size": 16}
    original: Any = timm.create_model(name, **options).eval()
    torch.manual_seed(0)
    for key, value in original.named_parameters():
        if key.endswith("weight") and value.dim() > 1:
            value.normal_(std=value[0].numel() ** -0.5)
        else:
            value.normal_(mean=float(key.endswith("weight")), std=0.3)
    with tempfile.TemporaryDirectory() as folder:
        save_for_hf(original, folder, model_args=options, safe_serialization=True)
        model = s4ext.Pretrained(folder).model()
    images = torch.randn(2, 3, *original.patch_embed.img_size)
    return float((model(images) - original(images)).abs().max())


def main() -> None:
    names, errors, refused = architectures(), {}, defaultdict(list)
    for name in names:
        try:
            errors[name] = logit_error(name)
        except s4ext.S4Error as error:
            refused[re.split(r", (which|and) s4ext|\(", str(error))[0].removeprefix(name)].append(
                name
            )
    for cause, group in sorted(refused.items(), key=lambda item: -len(item[1])):
        print(f"{len(group):3} refused: {group[0]}{cause}")
    print(f"{len(errors)} of {len(names)} architectures of timm {timm.__version__} load.")
    print(f"The largest error in a logit is {max(errors.values()):.1e}.")
    if wrong := [name for name, error in errors.items() if not error < TOLERANCE]:
        sys.exit(f"These differ from timm: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
