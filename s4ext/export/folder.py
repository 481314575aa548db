"""An export's folder: what goes into it, and what may be replaced there."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from s4ext.errors import S4Error, S4Warning
from s4ext.export.comparison import check_usable, warnings_about
from s4ext.export.images import images_for
from s4ext.export.onnx_file import INSTALL_ONNX, has_onnx, write_onnx
from s4ext.export.program import CONFIG, Classifier, trace, write_program
from s4ext.space.values import checked_integer
from s4ext.supernet import Model
from s4ext.writing import flush

FORMAT = 2
FILES = {"safetensors": "model.safetensors", "pt2": "model.pt2", "onnx": "model.onnx"}
INT8_FILES = {"int8": "model.int8.onnx", "comparison": "int8.json"}
COMPARISON_FORMAT = 1


def export_model(
    model: Model,
    folder: str | PathLike[str],
    formats: str | Iterable[str] | None = None,
    *,
    resize: bool = True,
    overwrite: bool = False,
    int8: bool = False,
    data: Any = None,
    images: int = 2000,
    on_progress: Callable[[int, int], object] | None = None,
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
        int8: also write a quantised ONNX file, and score and time it beside the float one. There is
            an `S4Warning` if it is worse, or if there is no `data`.
        data: for `int8`: what `load_data` takes or gives. Its training images calibrate the file,
            and its test images, or else those for validation, score it.
        images: the most that are scored.
        on_progress: called with the images scored so far, and their total.

    Returns:
        Each file's path, by its format or "config". With `int8` there are also "int8", and
        "comparison" for the JSON file of both accuracies and times.

    Raises:
        S4Error: a file is in the way, or an exported graph gives other logits, or the int8
            file is far off.

    Example:
        >>> export_model(load_model("runs/demo"), "small", "onnx")["onnx"]
        PosixPath('small/model.onnx')
    """
    if not isinstance(model, Model):
        raise S4Error(
            "export takes a Model, such as supernet.extract(subnet) or s4ext.load_model(folder), "
            f"not a {type(model).__name__}"
        )
    folder, chosen = Path(folder).expanduser(), _chosen(formats, int8)
    if data is not None and not int8:
        raise S4Error("data only calibrates and scores an int8 file: pass int8=True, or no data")
    own = _files(chosen, int8)
    config, most = _config(model, resize), checked_integer("images", images, 1)
    _check_free(folder, own.values(), config, overwrite)
    samples, figures = images_for(model, data, most, resize) if int8 else None, None
    with _staging_for(folder) as temporary:
        staging = Path(temporary)
        converted = _write(model, staging, chosen, config, resize)
        if samples and converted:
            from s4ext.export.int8_file import write_int8

            paths = staging / FILES["onnx"], staging / own["int8"]
            figures = write_int8(converted, *paths, samples, on_progress or (lambda *_: None))
            check_usable(figures)
            text = json.dumps({"format": COMPARISON_FORMAT} | figures, indent=1)
            (staging / own["comparison"]).write_text(text + "\n", encoding="utf-8")
        written = sorted(staging.iterdir())
        # Again, since tracing takes a while, and ONNX puts large weights in a file of their own.
        _check_free(folder, [path.name for path in written], config, overwrite)
        for path in written:
            flush(path)
        folder.mkdir(parents=True, exist_ok=True)
        for path in written:
            path.replace(folder / path.name)
    for message in warnings_about(figures) if figures else ():
        warnings.warn(message, S4Warning, stacklevel=2)
    others = (file for name, file in (FILES | INT8_FILES).items() if name not in own)
    if older := [file for file in others if (folder / file).exists()]:
        message = f"{folder} also holds {' and '.join(older)}, which this export did not write"
        warnings.warn(message, S4Warning, stacklevel=2)
    return {"config": folder / CONFIG} | {name: folder / file for name, file in own.items()}


def check_int8_export(
    model: Model, folder: Path, formats: Iterable[str] | None, *, resize: bool, overwrite: bool
) -> None:
    """Raises what `export_model` would before any work, for a caller with images yet to decode."""
    names = _files(_chosen(formats, int8=True), int8=True).values()
    _check_free(folder.expanduser(), names, _config(model, resize), overwrite)


def _files(formats: Iterable[str], int8: bool) -> dict[str, str]:
    return {name: FILES[name] for name in formats} | (INT8_FILES if int8 else {})


def _chosen(formats: str | Iterable[str] | None, int8: bool) -> list[str]:
    if formats is None and int8:
        formats = FILES
    if formats is None:
        if has_onnx():
            return list(FILES)
        warnings.warn(f"ONNX is left out until you {INSTALL_ONNX}", S4Warning, stacklevel=3)
        return [name for name in FILES if name != "onnx"]
    wanted = [formats] if isinstance(formats, str) else list(formats)
    if not wanted or any(name not in FILES for name in wanted):
        raise S4Error(f"the formats are {', '.join(FILES)}, not {wanted}")
    if int8 and "onnx" not in wanted:
        raise S4Error(f"int8 is for ONNX: add the format onnx to {' and '.join(wanted)}")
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


def _write(
    model: Model, folder: Path, formats: list[str], config: str, resize: bool
) -> torch.onnx.ONNXProgram | None:
    (folder / CONFIG).write_bytes(config.encode())
    if "safetensors" in formats:
        model.save(folder)
    if formats == ["safetensors"]:
        return None
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        classifier = Classifier(model, resize)
        given = classifier, trace(classifier), config
        if "pt2" in formats:
            write_program(*given, folder / FILES["pt2"])
        return write_onnx(*given, folder / FILES["onnx"]) if "onnx" in formats else None
