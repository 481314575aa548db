"""A supernet written by hand on `s4ext.ops`: ordinary PyTorch layers, read by leading slices."""

import argparse
import itertools
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import s4ext
from s4ext.ops import sliced_attention, sliced_linear, sliced_mlp

WIDTHS, HEADS, HIDDEN = (32, 48), (1, 3), (32, 96)
HEAD_DIM, PATCH, TOKENS, CLASSES, BATCH = 16, 7, 16, 10, 128


def normalised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width, inner = max(WIDTHS), max(HEADS) * HEAD_DIM
        self.qkv, self.out = nn.Linear(width, 3 * inner), nn.Linear(inner, width)
        self.up, self.down = nn.Linear(width, max(HIDDEN)), nn.Linear(max(HIDDEN), width)

    def forward(self, x: Tensor, heads: int, hidden: int) -> Tensor:
        attention = (self.qkv.weight, self.qkv.bias, self.out.weight, self.out.bias)
        x = x + sliced_attention(normalised(x), *attention, heads, HEAD_DIM)
        mlp = (self.up.weight, self.up.bias, self.down.weight, self.down.bias)
        return x + sliced_mlp(normalised(x), *mlp, hidden)


class OwnSupernet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH**2, max(WIDTHS))
        self.positions = nn.Parameter(0.5 * torch.randn(TOKENS, max(WIDTHS)))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(max(WIDTHS), CLASSES)

    def forward(self, images: Tensor, width: int, heads: int, hidden: int) -> Tensor:
        patches = F.unfold(images / 127.5 - 1, PATCH, stride=PATCH).mT
        x = sliced_linear(patches, self.embed.weight, self.embed.bias, width)
        x = x + self.positions[:, :width]
        for block in self.blocks:
            x = block(x, heads, hidden)
        return sliced_linear(normalised(x).mean(1), self.head.weight, self.head.bias, CLASSES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    random.seed(0)
    data, supernet = s4ext.load_data("builtin:demo"), OwnSupernet()
    subnets = list(itertools.product(WIDTHS, HEADS, HIDDEN))
    optimiser = torch.optim.AdamW(supernet.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(data.train), (BATCH,))
        logits = supernet(data.train.images[batch], *random.choice(subnets))
        optimiser.zero_grad()
        F.cross_entropy(logits, data.train.labels[batch]).backward()
        optimiser.step()
        schedule.step()

    with torch.no_grad():
        for width, heads, hidden in subnets:
            guesses = supernet(data.val.images, width, heads, hidden).argmax(1)
            accuracy = (guesses == data.val.labels).float().mean()
            print(f"width {width}, heads {heads}, hidden {hidden}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
