"""Files that are transparent, deeper than 8 bits, HEIC or large."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

import s4ext
from tests.data.image_files import pixels, write
from tests.data.parquet_files import encoded, noise

RAMP = np.arange(256).reshape(16, 16)


def loaded(folder, files, **options):
    for number, contents in enumerate(files):
        write(folder / f"test/a/{number}.png", contents)
    return s4ext.load_data(folder, **options).test


def deep_png(values):
    """From [height, width, 2 to 4 channels], which Pillow cannot write."""

    def chunk(contents):
        check = struct.pack(">I", zlib.crc32(contents))
        return struct.pack(">I", len(contents) - 4) + contents + check

    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def tiff(values, compressed=False):
    """From [height, width, channels], in the array's own type."""
    height, width, channels = values.shape
    strip = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if compressed else 1}
    tags |= {262: 1 if channels == 1 else 2, 273: 8, 277: channels, 278: height, 279: len(strip)}
    tags[339] = 2 if values.dtype.kind == "i" else 1
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(strip))
    return start + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("inks", "paper"), [([0], 255), ([128], 255), ([255], 0), ([0, 255], 128)])
def test_strokes_of_any_shade_show(tmp_path, mode, inks, paper):
    # What is transparent has the ink's colour too, as canvases leave it.
    drawing, expected = np.full((8, 8, 4), inks[0], np.uint8), np.full((8, 8), paper)
    drawing[..., 3] = 0
    for row, ink in enumerate(inks):
        drawing[row], expected[row] = (ink, ink, ink, 255), ink
    file = encoded(Image.fromarray(drawing).convert(mode))
    assert np.array_equal(loaded(tmp_path, [file], channels=1).images[0, 0], expected)


def test_alpha_blends_and_an_unused_channel_hides_nothing(tmp_path):
    colours = noise(1, side=16)[0] // 2
    files = [np.dstack([colours, alpha.astype(np.uint8)]) for alpha in (RAMP, 0 * RAMP)]
    blended, unused = pixels(loaded(tmp_path, files))
    cover = RAMP[..., None] / 255
    assert np.abs(blended - (colours * cover + 255 * (1 - cover))).max() <= 0.51
    assert np.array_equal(unused, colours)


DEEP_FILES = {
    "png": lambda values: encoded(values.astype(np.uint16)),
    "tiff": lambda values: encoded(values.astype(np.uint16), "TIFF"),
    "32-bit tiff": lambda values: encoded(values.astype(np.int32), "TIFF"),
    "colour png": lambda values: deep_png(np.dstack([values] * 3)),
    "png with alpha": lambda values: deep_png(np.dstack([values, 0 * values + 65535])),
    "colour tiff": lambda values: tiff(np.dstack([values] * 3).astype("<u2")),
    "packed colour tiff": lambda values: tiff(np.dstack([values] * 3).astype("<u2"), True),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_files_keep_their_levels_and_a_dark_one_stays_dark(tmp_path, kind, bits):
    images = [RAMP // 16, RAMP]
    split = loaded(tmp_path, [DEEP_FILES[kind](each << bits - 8) for each in images], channels=1)
    assert np.array_equal(split.images[:, 0], images) and split.levels == (0, 2**bits - 1)


def test_deep_arrays_and_datasets_share_one_scale_across_splits(tmp_path):
    dark, bright = ((each * 16).astype(np.uint16)[None] for each in (RAMP // 16, RAMP))
    np.savez(tmp_path / "set.npz", x_train=dark, y_train=[0], x_test=bright, y_test=[0])
    datasets = {"train": [(Image.fromarray(dark[0]), 0)], "test": (bright, np.zeros(1, int))}
    for data in map(s4ext.load_data, (tmp_path, datasets)):
        assert np.array_equal(data.train.images[0, 0], RAMP // 16)
        assert np.array_equal(data.test.images[0, 0], RAMP)


@pytest.mark.parametrize(
    ("dtype", "step", "black"), [("i1", 1, -128), ("<i2", 16, -1024), ("<i4", 4, -7)]
)
def test_signed_tiff_runs_from_its_lowest_value(tmp_path, dtype, step, black):
    images = [RAMP, RAMP // 4 + 128]
    files = [tiff((each * step + black).astype(dtype)[..., None]) for each in images]
    assert np.array_equal(loaded(tmp_path, files).images[:, 0], images)


def test_a_network_keeps_the_levels_that_it_trained_on(tmp_path, monkeypatch):
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "cache"))
    family = s4ext.ViT(image_size=16, patch_size=8, in_chans=1, num_classes=2, head_dim=4)
    supernet = s4ext.Supernet(
        s4ext.SearchSpace(family, embed_dim=[4], depth=[1], num_heads=[1], mlp_ratio=[1])
    )
    pictures = [(Image.fromarray((RAMP * 4).astype(np.uint16)), 0)]
    with pytest.raises(s4ext.S4Error, match="one black and one white"):
        s4ext.Evaluator(supernet).logits([supernet.space.largest], pictures)
    s4ext.train(supernet, loaded(tmp_path / "bright", [DEEP_FILES["png"](RAMP * 16)]), epochs=1)
    supernet.save(tmp_path)
    supernet = s4ext.Supernet.load(tmp_path)
    assert supernet.preprocessing.levels == (0, 4095)

    dark = loaded(tmp_path / "dark", [DEEP_FILES["png"](RAMP * 4)])
    assert np.array_equal(dark.images[0, 0], RAMP)
    for data in (dark, pictures):
        source = s4ext.data.as_source(data, preprocessing=supernet.preprocessing)
        assert np.array_equal(source.read(slice(1))[0][0, 0], RAMP // 4)


def test_heic_is_read_upright(tmp_path):
    def heic(picture, **options):
        file = BytesIO()
        pillow_heif.from_pillow(picture).save(file, quality=95, **options)
        return file.getvalue()

    smooth = Image.fromarray(noise(1, side=2)[0]).resize((64, 64), Image.Resampling.BILINEAR)
    turned = Image.Exif()
    turned[0x0112] = 6
    write(tmp_path / "test/a/0.heic", heic(smooth))
    file = heic(smooth.rotate(90), exif=turned.tobytes())
    write(tmp_path / "test/a/1.HEIC", file)
    errors = np.abs(pixels(s4ext.load_data(tmp_path).test) - np.asarray(smooth, float))
    assert errors.shape[0] == 2 and errors.mean((1, 2, 3)).max() < 3


def test_a_large_jpeg_is_drafted_unless_its_pixels_must_be_exact(tmp_path, monkeypatch):
    file = encoded(Image.fromarray(noise(1)[0]).resize((1600, 1300)), "JPEG")
    full, decoded_sizes = Image.open(BytesIO(file)).copy(), set()
    read = JpegImageFile.load_read

    def load_read(self, count):
        decoded_sizes.add(self.size)
        return read(self, count)

    monkeypatch.setattr(JpegImageFile, "load_read", load_read)
    for side, sizes in {32: {(400, 325)}, 600: {(400, 325), (800, 650)}}.items():
        ours = pixels(loaded(tmp_path, [file], image_size=side))[0]
        assert np.abs(ours - np.asarray(full.resize((side, side)), float)).mean() < 1
        assert decoded_sizes == sizes
    exact = s4ext.Preprocessing(32, [0] * 3, [1] * 3, s4ext.Geometry("squash"))
    assert np.array_equal(
        pixels(loaded(tmp_path, [file], preprocessing=exact))[0], full.resize((32, 32))
    )


@pytest.mark.parametrize(("offset", "mark"), [(0, 65535), (32768, 32768)])
def test_twelve_bits_outlast_a_faulty_pixel_and_an_offset(offset, mark):
    ramp = np.arange(4096, dtype=np.uint16).reshape(1, 64, 64)
    images = ramp + offset
    images[0, 0, 1] = mark
    split = s4ext.load_data((images, np.zeros(1, int))).train
    assert split.levels == (offset, offset + 4095)
    assert np.array_equal(split.images.flatten()[2:], ramp.flatten()[2:] // 16)
