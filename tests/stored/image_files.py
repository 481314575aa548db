"""The images of the runs in `image-files`, which s4ext 0.1.0 wrote in format 1.

They are what has since come to be read in another way: wide and tall, transparent, of 10 bits,
copied, or with no ending. `released.json` has that release's splits and logits.
"""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

SHAPES = [(4, 9, 3), (7, 4, 3), (8, 13, 3), (4, 6, 4), (5, 4, 1)]


def picture(number, label):
    shape = SHAPES[number % len(SHAPES)]
    noise = np.frombuffer(hashlib.shake_128(b"%d" % number).digest(np.prod(shape)), np.uint8)
    pixels = noise.reshape(shape) // 2
    if shape[2] == 1:
        return Image.fromarray(pixels[..., 0].astype(np.uint16) * 8)
    pixels[..., label] += 127
    return Image.fromarray(pixels)


def write(folder, numbers=range(90)):
    for number in numbers:
        label = number % 3
        path = Path(folder, "abc"[label], f"{number}.png" if number != 7 else "7")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(number - 30 * (78 <= number < 90), label).save(path, "PNG")
