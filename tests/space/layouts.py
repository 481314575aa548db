"""Toy families, and brute force over their spaces that shares no code with the enumerator."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import product

from s4ext.errors import S4Error
from s4ext.space import Decision, Layout, SearchSpace, SizedStep, Subnet


@dataclass(frozen=True)
class Step(SizedStep):
    name: str
    weights: int
    tokens: int

    @property
    def params(self):
        return self.weights

    @property
    def macs(self):
        return self.weights * self.tokens


def attention(block, width, heads):
    return Step(f"attention {block}", 4 * width * heads * 8 + heads, tokens=11)


def mlp(block, width, tokens, ratio):
    hidden = math.floor(width * ratio)
    return Step(f"mlp {block}", 2 * width * hidden + hidden, tokens)


@dataclass(frozen=True)
class Plain(Layout):
    """Like ViT."""

    dimensions = ("embed_dim", "depth", "num_heads", "mlp_ratio")

    def layout(self, embed_dim, depth):
        steps = [Step("stem", 48 * embed_dim, 4)]
        for block in range(depth):
            steps.append(Decision("num_heads", block, partial(attention, block, embed_dim)))
            steps.append(Decision("mlp_ratio", block, partial(mlp, block, embed_dim, 5)))
        return [*steps, Step("head", 10 * embed_dim, 1)]

    def check_choices(self, choices):
        pass

    def blocks(self, depth):
        return depth


@dataclass(frozen=True)
class Staged(Layout):
    """Like Swin: no choice of heads, even widths only, and a fixed block on either side."""

    dimensions = ("embed_dim", "depth", "mlp_ratio")

    def layout(self, embed_dim, depth):
        stages = [([0], 1, 64), (range(2, 2 + depth), 2, 9), ([1], 4, 1)]
        steps = []
        for blocks, scale, tokens in stages:
            width = scale * embed_dim
            steps.append(Step("merge", width * width, tokens))
            steps += [Decision("mlp_ratio", b, partial(mlp, b, width, tokens)) for b in blocks]
        return steps

    def check_choices(self, choices):
        for width in choices["embed_dim"]:
            if width % 2:
                raise S4Error(f"embed_dim must be even, not {width}")

    def blocks(self, depth):
        return depth + 2


def plain_space(**changes):
    choices = {
        "embed_dim": [32, 48, 64],
        "depth": [3, 4, 5],
        "num_heads": [2, 3, 4],
        "mlp_ratio": [2, 2.5, 3],
    }
    return SearchSpace(Plain(), **{**choices, **changes})


def staged_space(**changes):
    choices = {"embed_dim": [8, 12, 16], "depth": [2, 3, 4], "mlp_ratio": [2, 3, 4]}
    return SearchSpace(Staged(), **{**choices, **changes})


def size(family, subnet, what="params"):
    values = {name: iter(getattr(subnet, name)) for name in family.dimensions[2:]}
    steps = (
        item.step(Fraction(str(next(values[item.dimension]))))
        if isinstance(item, Decision)
        else item
        for item in family.layout(subnet.embed_dim, subnet.depth)
    )
    return int(sum(getattr(step, what) for step in steps))


def fits(family, subnet, budget):
    within = (budget.min_params or 0) <= size(family, subnet) <= (budget.params or math.inf)
    return within and size(family, subnet, "macs") <= (budget.macs or math.inf)


def distribution(space):
    """{subnet: its probability when each decision is uniform}"""
    widths, depths, *others = space.choices.values()
    result = {}
    for width, depth in product(widths, depths):
        blocks = space.family.blocks(depth)
        rows = [
            list(product(own, repeat=blocks)) if space.per_block else [(v,) * blocks for v in own]
            for own in others
        ]
        chance = Fraction(1, len(widths) * len(depths) * math.prod(map(len, rows)))
        for row in product(*rows):
            per_block = dict(zip(space.dimensions[2:], row, strict=True))
            result[Subnet(width, depth, **per_block)] = chance
    return result
