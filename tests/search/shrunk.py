"""A stand-in for a shrunk model: an axis for each block, and a divergence that nearly adds up."""

import numpy as np

import s4ext
from s4ext.evaluation.scorer import Scorer

RANGES = {"num_heads": list(range(1, 13)), "mlp_ratio": [n / 4 for n in range(1, 17)]}


class Shrunk(Scorer):
    """Each unit that a subnet lacks adds a random vector to its output, and later units add less.

    A common direction makes cuts interact. `guess` is the best subnet under importances that are
    wrong by a factor of about e^`doubt`, and fills the budget.
    """

    labels = None

    def __init__(self, seed, blocks=12, images=256, outputs=16, doubt=0.7):
        super().__init__("divergence", images, outputs)
        rng, self.blocks, self.work = np.random.default_rng(seed), blocks, 0
        self.family = s4ext.ViT(image_size=32, patch_size=16, num_classes=10)
        self.difficulty = rng.lognormal(-0.25, 0.7, images) / outputs
        self.errors, self.tails = {}, {}
        for name, values in RANGES.items():
            for block in range(blocks):
                units = rng.lognormal(-5, 0.8) * np.exp(-np.linspace(0, 3, len(values)))
                vectors = np.sqrt(units)[:, None, None] * rng.normal(
                    0.03, 1, (len(values), images, outputs)
                )
                for n, value in enumerate(values):
                    self.errors[name, block, value] = vectors[n + 1 :].sum(axis=0)
                    self.tails[name, block, value] = units[n + 1 :].sum()
        whole = self.space({name: [values] * blocks for name, values in RANGES.items()})
        self.budget = s4ext.Budget(params=self.family.count_params(whole.largest) * 0.55)
        wrong = {(name, b): rng.lognormal(0, doubt) for name in RANGES for b in range(blocks)}
        self.guess, self.ideal = (
            whole.cheapest(
                lambda *key, by=by: self.tails.get(key, 0) * by.get(key[:2], 1), self.budget
            )[0]
            for by in (wrong, {})
        )

    def space(self, choices):
        limits = {name: values[-1] for name, values in RANGES.items()}
        return s4ext.SearchSpace(
            self.family, embed_dim=768, depth=self.blocks, limits=limits, **choices
        )

    def around_guess(self):
        def near(values, own):
            return sorted(values, key=lambda value: abs(value - own))[:3]

        return self.space(
            {k: [near(all_, own) for own in getattr(self.guess, k)] for k, all_ in RANGES.items()}
        )

    def measure(self, quantity, subnets, indices):
        self.work += len(subnets) * len(indices)
        outputs = [sum(self.errors[key][indices] for key in self._keys(s)) for s in subnets]
        return np.square(outputs).sum(axis=-1) * self.difficulty[indices]

    def expected(self, subnet):
        """The divergence over all images that could be drawn, less the interactions."""
        return sum(self.tails[key] for key in self._keys(subnet))

    def gap_closed(self, subnet):
        """0 for the guess, and 1 for the ideal."""
        guess = self.expected(self.guess)
        return (guess - self.expected(subnet)) / (guess - self.expected(self.ideal))

    def _keys(self, subnet):
        return [(name, *each) for name in RANGES for each in enumerate(getattr(subnet, name))]
