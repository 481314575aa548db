"""An export's folder: what goes into it, and what may be replaced there."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from s4ext.errors import S4Error, S4Warning
from s4ext.export.onnx_file import INSTALL_ONNX, has_onnx, write_onnx
from s4ext.export.program import CONFIG, Classifier, trace, write_program
from s4ext.supernet import Model
from s4ext.writing import flush

FORMAT = 2
FILES = {"safetensors": "model.safetensors", "pt2": "model.pt2", "onnx": "model.onnx"}

_GRAPH_WRITERS = {"pt2": write_program, "onnx": write_onnx}


def export_model(
    model: Model,
    folder: str | PathLike[str],
    formats: str | Iterable[str] | None = None,
    *,
    resize: bool = True,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Write a model and its config.json. No file appears until all give the model's logits.

    Args:
        model: such as `load_model(folder)` or `supernet.extract(subnet)`.
        folder: where the files go. It is made if need be.
        formats: any of "safetensors", "pt2" (a `torch.export` program) and "onnx". The default is
            all, or the first two with a warning if ONNX is not installed. The last two run without
            s4ext, from uint8 images [batch, channels, height, width] to float32 logits.
        resize: False makes those take only images of the model's own size.
        overwrite: replace files of the same names.

    Returns:
        Each file's path, by its format or "config".

    Raises:
        S4Error: a file is in the way, or an exported graph gives other logits.

    Example:
        >>> export_model(load_model("runs/demo"), "small", "onnx")["onnx"]
        PosixPath('small/model.onnx')
    """
    if not isinstance(model, Model):
        raise S4Error(
            "export takes a Model, such as supernet.extract(subnet) or s4ext.load_model(folder), "
            f"not a {type(model).__name__}"
        )
    folder, chosen = Path(folder).expanduser(), _chosen(formats)
    names, config = [FILES[name] for name in chosen], _config(model, resize)
    _check_free(folder, names, config, overwrite)
    with _staging_for(folder) as temporary:
        staging = Path(temporary)
        _write(model, staging, chosen, config, resize)
        written = sorted(staging.iterdir())
        # Again, since tracing takes a while, and ONNX puts large weights in a file of their own.
        _check_free(folder, [path.name for path in written], config, overwrite)
        for path in written:
            flush(path)
        folder.mkdir(parents=True, exist_ok=True)
        for path in written:
            path.replace(folder / path.name)
    if older := [name for name in FILES.values() if name not in names and (folder / name).exists()]:
        message = f"{folder} also holds {' and '.join(older)}, which this export did not write"
        warnings.warn(message, S4Warning, stacklevel=2)
    return {"config": folder / CONFIG} | {name: folder / FILES[name] for name in chosen}


def _chosen(formats: str | Iterable[str] | None) -> list[str]:
    if formats is None:
        if has_onnx():
            return list(FILES)
        warnings.warn(f"ONNX is left out until you {INSTALL_ONNX}", S4Warning, stacklevel=3)
        return [name for name in FILES if name != "onnx"]
    wanted = [formats] if isinstance(formats, str) else list(formats)
    if not wanted or any(name not in FILES for name in wanted):
        raise S4Error(f"the formats are {', '.join(FILES)}, not {wanted}")
    if "onnx" in wanted and not has_onnx():
        raise S4Error(f"ONNX needs packages that are not installed: {INSTALL_ONNX}")
    return [name for name in FILES if name in wanted]


def _config(model: Model, resize: bool) -> str:
    family, subnet = model.family, model.subnet
    size = ["height", "width"] if resize else [family.image_size] * 2
    config = {
        "format": FORMAT,
        "input": {"dtype": "uint8", "shape": ["batch", family.in_chans, *size]},
        "subnet": subnet.to_dict(),
        "params": family.count_params(subnet).item(),
        "macs": family.count_macs(subnet).item(),
        **model._description(),
    }
    return json.dumps(config, indent=1) + "\n"


def _check_free(folder: Path, names: Iterable[str], config: str, overwrite: bool) -> None:
    for path in (folder / name for name in (*names, CONFIG)):
        if path.is_dir():
            raise S4Error(f"{path} is a folder, where a file is to go: export to another folder")
        is_same = path.name == CONFIG and path.is_file() and path.read_bytes() == config.encode()
        if os.path.lexists(path) and not (overwrite or is_same):
            raise S4Error(
                f"{path} exists: export to another folder, or replace it with --overwrite "
                "(overwrite=True in Python)"
            )


def _staging_for(folder: Path) -> TemporaryDirectory[str]:
    """On the folder's file system, so that a finished file moves into it at once."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        return TemporaryDirectory(prefix=".s4ext.", dir=nearest)
    except OSError as error:
        raise S4Error(
            f"cannot write in {nearest} ({error.strerror}): export to another folder"
        ) from None


def _write(model: Model, folder: Path, formats: list[str], config: str, resize: bool) -> None:
    (folder / CONFIG).write_bytes(config.encode())
    if "safetensors" in formats:
        model.save(folder)
    if graphs := [name for name in formats if name in _GRAPH_WRITERS]:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            classifier = Classifier(model, resize)
            program = trace(classifier)
            for name in graphs:
                _GRAPH_WRITERS[name](classifier, program, config, folder / FILES[name])
