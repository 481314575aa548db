"""A search on a rough score, whose finalists get the full one."""

import numpy as np
import pytest

import s4ext
from tests.search.scorers import ImageScorerBase, Recorder, SharedWeights, linear

FAMILY = s4ext.ViT(image_size=8, patch_size=4, num_classes=3, head_dim=8)
SPACE = s4ext.SearchSpace(
    FAMILY, embed_dim=[8, 16, 24], depth=[2, 3, 4], num_heads=[1, 2, 3], mlp_ratio=[1, 2, 3]
)
BUDGET = s4ext.Budget(params="12k", macs="60k")


class Rounded(ImageScorerBase):
    """Disagrees with `exact` on a few images of each subnet."""

    def __init__(self, exact):
        super().__init__(exact.num_images)
        self.exact = exact

    def marks(self, subnet):
        return self.exact.marks(subnet) ^ (self.exact._noise(("int8", subnet)) > 0.6)


@pytest.mark.parametrize("seed", range(3))
def test_the_result_holds_full_scores_of_the_best_and_of_the_fronts(seed):
    exact = SharedWeights(300, seed)
    options = {"generations": 6, "population": 30, "seed": seed, "parents": 4}
    rough = s4ext.evolve(SPACE, BUDGET, Rounded(exact), **options)
    result = s4ext.evolve(SPACE, BUDGET, exact, screen=(screen := Rounded(exact)), **options)
    assert result.subnet_images == exact.work + screen.work
    assert exact.work == 300 * len(result.history) < screen.work / 3

    subnets, scores = [c.subnet for c in result.history], [c.score for c in result.history]
    assert scores == exact(subnets).tolist() != screen(subnets).tolist()
    assert result.score == max(scores)
    by_rank = sorted(rough.history, key=lambda candidate: candidate.rank)
    by_macs = [
        c for c in by_rank if all(o.score < c.score for o in by_rank if o.macs <= c.macs and o != c)
    ]
    assert set(subnets) >= {c.subnet for c in (*by_rank[:8], *rough.pareto, *by_macs)}
    for own, other in zip(result.generations, rough.generations, strict=True):
        tried = [{*g.dropped, *(c.subnet for c in g.scored)} for g in (own, other)]
        assert tried[0] == tried[1]
        assert own.best.score == max(c.score for c in result.history if c.generation <= own.index)
    assert result.to_dict()["screened"]
    assert "screened" not in rough.to_dict()


def test_a_start_that_the_screen_misjudges_still_wins():
    start = s4ext.Subnet(16, 3, 2, 2)
    score = Recorder(lambda subnets: [float(each == start) for each in subnets])

    def screen(subnets):
        return np.array(linear(embed_dim=1)(subnets)) - [99 * (each == start) for each in subnets]

    result = s4ext.evolve(SPACE, BUDGET, score, 3, 10, method="trades", start=start, screen=screen)
    assert (result.best, result.score, len(score.calls)) == (start, 1, 1)


def test_a_screen_must_be_a_function():
    with pytest.raises(s4ext.S4Error, match="screen must be a function, not 'int8'"):
        s4ext.evolve(SPACE, BUDGET, linear(depth=1), screen="int8")
