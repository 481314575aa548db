"""Reads the ViT and DINOv2 models of Hugging Face's transformers."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s4ext.errors import S4Error, S4Warning
from s4ext.families.image_processor import Statistics, processor_statistics
from s4ext.formats.original import Original, from_timm_layout, unsupported

try:
    import transformers
except ImportError:
    raise S4Error("this model needs transformers: pip install transformers") from None

_MODEL_TYPES = ("vit", "dinov2")
# To timm's names, from those of transformers 4 and 5. They apply in this order.
_RENAMED = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    r"^classifier": "head",
}
_UNUSED = re.compile(r"pooler\.|mask_token")


def load(name: str) -> Original:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _check(config, name)
        classifies = any("ForImageClassification" in each for each in config.architectures or ())
        auto: Any = (
            transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        )
        model, report = auto.from_pretrained(name, output_loading_info=True)
    except S4Error:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise S4Error(f"transformers cannot load {name}: {error}") from None
    if missing := sorted(key for key in report["missing_keys"] if not _UNUSED.search(key)):
        raise S4Error(f"{name} has no weights for {missing[0]}")
    return read(model, name)


def read(model: Any, origin: str) -> Original:
    config = model.config
    _check(config, origin)
    state = _timm_layout(model.state_dict())
    if "head.weight" in state and state["head.weight"].shape[1] != config.hidden_size:
        raise S4Error(
            f"{origin} classifies the class token joined with the mean of the patches, which "
            "s4ext's ViT cannot represent: start from its backbone"
        )
    mean, std = _statistics(config)
    names = [config.id2label[index] for index in sorted(config.id2label)]
    placeholders = names == [f"LABEL_{index}" for index in range(len(names))]
    return from_timm_layout(
        state,
        origin,
        heads=config.num_attention_heads,
        eps=config.layer_norm_eps,
        pool="cls",
        mean=mean,
        std=std,
        class_names=None if placeholders else names,
    )


def _check(config: Any, origin: str) -> None:
    if config.model_type not in _MODEL_TYPES:
        raise S4Error(
            f"{origin} has the model type {config.model_type}, and a pretrained start from "
            f"transformers needs {' or '.join(_MODEL_TYPES)}"
        )
    if getattr(config, "use_swiglu_ffn", False):
        raise unsupported(origin, "SwiGLU layers (use_swiglu_ffn)")
    if config.hidden_act not in ("gelu", "gelu_python"):
        raise unsupported(origin, f"the activation {config.hidden_act}")
    for sizes in (config.image_size, config.patch_size):
        if isinstance(sizes, Sequence) and sizes[0] != sizes[1]:
            raise unsupported(origin, f"images or patches that are not square ({sizes})")


def _timm_layout(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for name, value in theirs.items():
        if not _UNUSED.search(name):
            for pattern, replacement in _RENAMED.items():
                name = re.sub(pattern, replacement, name)
            state[name] = value
    for query in [name for name in state if ".attn.q." in name]:
        parts = [state.pop(query.replace(".q.", f".{part}.")) for part in "qkv"]
        state[query.replace(".q.", ".qkv.")] = torch.cat(parts)
    return state


def _statistics(config: Any) -> Statistics:
    name, (mean, std) = config.name_or_path, processor_statistics({}, config)
    if name:
        try:
            settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            return processor_statistics(settings, config)
        except OSError:
            message = f"{name} has no image processor: using mean {mean} and std {std}"
            warnings.warn(message, S4Warning, stacklevel=2)
    return mean, std
