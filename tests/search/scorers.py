"""Scoring functions whose right answers are known, and which record how they were used."""

import zlib
from collections import defaultdict

import numpy as np


def value(subnet, name):
    """That of the first block, which a change of depth leaves alone."""
    values = getattr(subnet, name)
    return values[0] if isinstance(values, tuple) else values


def linear(**slopes):
    """A plain score with these slopes per unit of each dimension."""
    return lambda subnets: [sum(k * value(s, name) for name, k in slopes.items()) for s in subnets]


class Recorder:
    def __init__(self, score):
        self.score = score
        self.calls = []

    def __call__(self, subnets):
        self.calls.append(list(subnets))
        return self.score(subnets)


class ImageScorerBase:
    """Subclasses give `marks(subnet)`, for all images."""

    def __init__(self, num_images):
        self.num_images = num_images
        self.calls = []

    def __call__(self, subnets):
        return self.correct(subnets, np.arange(self.num_images)).mean(axis=1)

    def correct(self, subnets, indices):
        subnets = list(subnets)
        self.calls.append((subnets, indices))
        return np.stack([self.marks(subnet)[indices] for subnet in subnets])

    @property
    def work(self):
        return sum(len(subnets) * len(indices) for subnets, indices in self.calls)

    def images_by_subnet(self):
        images = defaultdict(list)
        for subnets, indices in self.calls:
            for subnet in subnets:
                images[subnet] += indices.tolist()
        return images


class Thresholds(ImageScorerBase):
    """Over all validation sets that could be drawn, a subnet's accuracy is `accuracy(subnet)`.

    An image is right if its difficulty is below that. A share `own` of difficulties is drawn anew
    for each subnet. The images are sorted by difficulty, as a user's may be by class.
    """

    def __init__(self, accuracy, num_images, seed, own=0.1):
        super().__init__(num_images)
        self.accuracy, self.own = accuracy, own
        self.rng = np.random.default_rng([seed, 1])
        self.difficulty = np.sort(self.rng.random(num_images))
        self.known = {}

    def marks(self, subnet):
        if subnet not in self.known:
            draw = self.rng.random(self.num_images) / self.own
            self.known[subnet] = np.where(draw < 1, draw, self.difficulty) < self.accuracy(subnet)
        return self.known[subnet]


class SharedWeights(ImageScorerBase):
    """Like a supernet: each decision nudges every image's margin, so related subnets agree most.

    `churn` sets how much subnets disagree, and `merit` how much their true accuracies differ.
    """

    def __init__(self, num_images, seed, churn=0.25, merit=0.02):
        super().__init__(num_images)
        self.seed, self.churn, self.merit = seed, churn, merit
        self.margin = np.sort(np.random.default_rng([seed, 2]).normal(0.3, 1, num_images))
        self.nudges = {}
        self.known = {}

    def _noise(self, key):
        rng = np.random.default_rng([self.seed, zlib.crc32(repr(key).encode())])
        return self.merit * rng.normal() + self.churn * rng.normal(size=self.num_images)

    def marks(self, subnet):
        if subnet not in self.known:
            blocks = enumerate(zip(subnet.num_heads, subnet.mlp_ratio, strict=True))
            parts = [subnet.embed_dim, ("depth", subnet.depth), *blocks]
            for part in parts:
                if part not in self.nudges:
                    self.nudges[part] = self._noise(part)
            inherited = sum(self.nudges[part] for part in parts) / np.sqrt(len(parts))
            self.known[subnet] = self.margin + 0.8 * inherited + 0.6 * self._noise(subnet) > 0
        return self.known[subnet]
