import numpy as np
import pytest

import s4ext
from s4ext.evaluation.scorer import Scorer
from s4ext.shrinking.sweeps import Judge, peak

SUBNETS = [s4ext.Subnet(8 * (1 + i), 1, num_heads=1, mlp_ratio=1) for i in range(8)]


class Noisy(Scorer):
    """Divergences around the given means, on images that differ far more than the subnets do."""

    labels = None

    def __init__(self, means, seed):
        super().__init__("divergence", 100, 2)
        random = np.random.default_rng(seed)
        noise = random.exponential(5, 100) + random.normal(0, 0.1, (len(means), 100))
        self.values, self.runs = noise + np.array(means)[:, None], np.zeros(noise.shape, int)

    def measure(self, quantity, subnets, indices):
        places = np.ix_([SUBNETS.index(each) for each in subnets], indices)
        self.runs[places] += 1
        return self.values[places]


@pytest.mark.parametrize("seed", range(5))
def test_a_sweep_finds_the_peak_and_runs_few_images_past_it(seed):
    scorer = Noisy([2, 1, 0, 1, 2, 0, 0, 0], seed)
    judge, steps = Judge(scorer, 20), [[each] for each in SUBNETS]
    assert peak([[], *steps], judge, s4ext.Budget(params=1)) == SUBNETS[2]
    assert scorer.runs.sum(1).tolist() == [100, 100, 100, 12, 12, 0, 0, 0]
    assert judge.quick(SUBNETS) == pytest.approx(-scorer.values[:, :20].mean(1))
    assert judge(SUBNETS) == pytest.approx(-scorer.values.mean(1))
    assert (scorer.runs == 1).all()


def test_equal_subnets_seldom_lead_and_a_better_one_does():
    judges = [Judge(Noisy([1, 1, 0.9], seed), 20) for seed in range(200)]
    assert 0 < sum(each.leads(*SUBNETS[:2]) for each in judges) < 12
    assert all(each.leads(SUBNETS[2], SUBNETS[0]) for each in judges)
    assert not any(each.trails(SUBNETS[2], SUBNETS[0]) for each in judges)
