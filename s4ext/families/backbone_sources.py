"""Finds a pretrained ViT by name, and builds it with timm or with transformers."""

from __future__ import annotations

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from s4ext.errors import S4Error, S4Warning
from s4ext.geometry import Geometry
from s4ext.hub import NAMES, find_file, is_folder, processor_settings, resolve
from s4ext.image_processor import (
    processor_geometry,
    processor_size,
    processor_statistics,
    timm_geometry,
)
from s4ext.timm_layout import from_transformers

_WRAPPED = "timm_model."
# Parts of a transformers model that no layer's tokens depend on. A checkpoint may lack them.
_UNUSED = ("pooler", "mask_token")
# They say who saved a config, or describe a head, and change no token.
_NO_SETTINGS = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "architectures")


class Pixels(NamedTuple):
    """The images that a backbone was trained on."""

    size: int
    patch_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    geometry: Geometry


class Source(ABC):
    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name, self._config = name, config

    @property
    @abstractmethod
    def settings(self) -> Any:
        """As JSON: what decides the tokens, apart from the weights."""

    @abstractmethod
    def outline(self, image_size: int | None) -> nn.Module:
        """The model on the meta device, which takes no weights."""

    @abstractmethod
    def pretrained(self, image_size: int) -> nn.Module: ...

    @abstractmethod
    def pixels(self, model: Any) -> Pixels: ...

    @abstractmethod
    def tokens(self, model: Any, images: Tensor, layers: int | None) -> Sequence[Tensor]:
        """The outputs of the last `layers` layers, or of all, before any final norm."""

    @abstractmethod
    def heads(self, model: Any) -> int: ...

    def timm_name(self, name: str) -> str:
        return name


class _Timm(Source):
    @property
    def settings(self) -> Any:
        architecture = self._config.get("architecture", self.name.partition(".")[0])
        return [architecture, self._config.get("model_args", {})]

    def outline(self, image_size: int | None) -> nn.Module:
        with torch.device("meta"):
            return self._create(image_size, pretrained=False)

    def pretrained(self, image_size: int) -> nn.Module:
        return self._create(image_size, pretrained=True, **self._unwrapped())

    def _unwrapped(self) -> dict[str, Any]:
        """Options that give timm the weights which its wrapper in transformers saved."""
        is_wrapped = self._config.get("model_type") == "timm_wrapper"
        path = find_file(self.name, "model.safetensors") if is_wrapped else None
        stored = load_file(path) if path else {}
        if not any(name.startswith(_WRAPPED) for name in stored):
            return {}
        state = {name.removeprefix(_WRAPPED): value for name, value in stored.items()}
        state = {name: value for name, value in state.items() if not name.startswith("head.")}
        overlay = {"state_dict": state, "source": "", "num_classes": 0}
        return {"num_classes": 0, "pretrained_cfg_overlay": overlay}

    def _create(self, image_size: int | None, pretrained: bool, **options: Any) -> nn.Module:
        import timm

        prefix = "local-dir:" if is_folder(self.name) else "hf-hub:" if self._config else ""
        return timm.create_model(prefix + self.name, pretrained, img_size=image_size, **options)

    def pixels(self, model: Any) -> Pixels:
        patches, config = model.patch_embed, model.pretrained_cfg
        size = (patches.img_size or config["input_size"])[-1]
        mean, std = tuple(config["mean"]), tuple(config["std"])
        return Pixels(size, patches.patch_size[-1], mean, std, timm_geometry(config, self.name))

    def tokens(self, model: Any, images: Tensor, layers: int | None) -> Sequence[Tensor]:
        outputs = model.forward_intermediates(
            images, layers, return_prefix_tokens=True, output_fmt="NLC", intermediates_only=True
        )
        return [each if isinstance(each, Tensor) else torch.cat(each[::-1], 1) for each in outputs]

    def heads(self, model: Any) -> int:
        return model.blocks[0].attn.num_heads


class _Transformers(Source):
    @property
    def settings(self) -> Any:
        vision = self._config.get("vision_config", self._config)
        return {key: value for key, value in vision.items() if key not in _NO_SETTINGS}

    def outline(self, image_size: int | None) -> nn.Module:
        with _quiet_transformers() as transformers, torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            vision = getattr(config, "vision_config", config)
            return transformers.AutoModel.from_config(vision, dtype=torch.float32)

    def pretrained(self, image_size: int) -> nn.Module:
        outline: Any = self.outline(image_size)
        with _quiet_transformers():
            model, report = type(outline).from_pretrained(
                self.name, dtype=torch.float32, output_loading_info=True
            )
        for key in sorted(report["missing_keys"]):
            if not any(part in key for part in _UNUSED):
                raise S4Error(f"the weights of backbone {self.name} lack {key}: save them again")
            # They were drawn at random, which would give each load another digest.
            model.get_parameter(key).detach().zero_()
        # Copies, since the file's own tensors are mapped from it and would change with it.
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
        return model

    def pixels(self, model: Any) -> Pixels:
        config = model.config
        own = processor_settings(self.name) or {}
        mean, std = processor_statistics(own, config)
        is_stated = "image_mean" in own or not own.get("do_normalize", True)
        if not is_stated and config.model_type != "clip_vision_model":
            warnings.warn(
                f"backbone {self.name} has no preprocessor_config.json with a mean and std: using "
                f"mean {mean} and std {std}. Save its image processor beside it",
                S4Warning,
                stacklevel=2,
            )
        size = processor_size(own) or config.image_size
        geometry = processor_geometry(own, config.model_type, self.name)
        return Pixels(size, config.patch_size, mean, std, geometry)

    def tokens(self, model: Any, images: Tensor, layers: int | None) -> Sequence[Tensor]:
        options = {"output_hidden_states": True, "return_dict": True}
        resized = images.shape[-1] != model.config.image_size
        # Models without this option always fit their positions to the images.
        if resized and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            options["interpolate_pos_encoding"] = True
        outputs = model(pixel_values=images, **options).hidden_states[1:]
        return outputs[-layers:] if layers else outputs

    def heads(self, model: Any) -> int:
        return model.config.num_attention_heads

    def timm_name(self, name: str) -> str:
        return from_transformers(name)


@contextmanager
def _quiet_transformers() -> Iterator[Any]:
    """Without its progress bar, and its list of the text weights that a vision model skips."""
    try:
        import transformers
    except ImportError:
        raise S4Error("this backbone needs transformers: pip install transformers") from None
    logging = transformers.logging
    verbosity, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bar:
            logging.enable_progress_bar()


def find_source(name: str) -> Source:
    library, config = resolve(name)
    if not config:
        import timm

        if not timm.is_model(name):
            raise S4Error(f"unknown backbone {name!r}: it is {NAMES}")
    return (_Timm if library == "timm" else _Transformers)(name, config)
