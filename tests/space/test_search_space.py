import itertools
import json
import pickle
from fractions import Fraction

import pytest

from s4ext.errors import BudgetError, S4Error
from s4ext.families import ViT
from s4ext.space import Budget, SearchSpace, Subnet
from tests.space.layouts import Plain, plain_space, size, staged_space


def test_choices_and_steps():
    space = plain_space(embed_dim=[64, 32, 40, 96], depth=4, steps={"num_heads": 2, "depth": 1})
    assert space.choices["embed_dim"] == (32, 40, 64, 96) and space.choices["depth"] == (4,)
    assert space.steps == {"embed_dim": 8, "depth": 0, "num_heads": 2, "mlp_ratio": 0.5}
    assert space.smallest == Subnet(32, 4, 2, 2)
    assert space.center == Subnet(40, 4, 3, 2.5)
    assert space.largest == Subnet(96, 4, 4, 3)


def test_steps_of_a_tenth_do_not_drift():
    start = moved = plain_space(mlp_ratio=[0.1, 0.2, 0.3])
    for _ in range(30):
        moved = moved.shifted({"mlp_ratio": 1})
    assert moved.choices["mlp_ratio"] == (3.1, 3.2, 3.3)
    assert moved.shifted((0, 0, 0, -30)) == start


@pytest.mark.parametrize(
    "space",
    [
        plain_space(depth=3, mlp_ratio=[Fraction(1, 3), Fraction(2, 3)], per_block=False),
        staged_space(steps={"embed_dim": 2}),
    ],
)
def test_round_trips(space):
    stored = json.loads(json.dumps(space.to_dict()))
    copies = [SearchSpace.from_dict(space.family, stored), pickle.loads(pickle.dumps(space))]
    assert set(copies) == {space}
    assert eval(repr(space), {"SearchSpace": SearchSpace, **_family_by_name(space)}) == space
    with pytest.raises(AttributeError):
        space.per_block = True


def _family_by_name(space):
    return {type(space.family).__name__: type(space.family)}


def test_membership():
    mixed = Subnet(32, 3, [2, 3, 4], 2)
    assert mixed in plain_space() and mixed not in plain_space(per_block=False)
    for outsider in (Subnet(40, 3, 2, 2), Subnet(32, 3, 5, 2), Subnet(32, 3, [2] * 4, 2), None):
        assert outsider not in plain_space()
    assert Subnet(8, 2, mlp_ratio=2) in staged_space()
    assert Subnet(8, 2, 2, 2) not in staged_space()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plain_space(num_head=[1]), "'num_head'.* did you mean num_heads"),
        (lambda: staged_space(num_heads=[1]), "cannot have 'num_heads'"),
        (lambda: SearchSpace(Plain(), embed_dim=8, depth=1), "num_heads and mlp_ratio"),
        (lambda: SearchSpace("vit"), "not 'vit'"),
        (lambda: plain_space(depth=[]), "depth takes 1 to 2048 values"),
        (lambda: plain_space(embed_dim=itertools.count(1)), "embed_dim takes 1 to 2048 values"),
        (lambda: plain_space(depth=[2, 2.0]), "depth lists 2 twice"),
        (lambda: plain_space(depth=[2, 1000]), "not 1000"),
        (lambda: plain_space(embed_dim=range(1, 129), depth=range(1, 129)), "too many choices"),
        (lambda: plain_space(steps={"depth": 0.5}), "step of depth must be a whole number"),
        (lambda: plain_space(steps={"depth": 0}), "step of depth must be above 0"),
        (lambda: plain_space(steps={"width": 8}), "cannot have 'width'"),
        (lambda: plain_space(per_block="no"), "not 'no'"),
        (lambda: staged_space(embed_dim=[8, 9]), "even, not 9"),
        (lambda: plain_space().shifted((1, 0)), r"not \(1, 0\)"),
        (lambda: plain_space().shifted({"embed_dim": -2}), "embed_dim must be above 0"),
        (lambda: plain_space(depth=3).shifted({"depth": 1}), "depth has one choice"),
        (lambda: plain_space().sample(-1), "not -1"),
        (lambda: plain_space().sample(10**12), "not 1000000000000"),
        (lambda: plain_space().sample(1, seed=-1), "seed"),
        (lambda: plain_space().sample(1, budget=30e6), "expected a Budget"),
        (lambda: plain_space(depth=12).all_subnets(), "too many to list"),
    ],
)
def test_wrong_input_is_named(make, message):
    with pytest.raises(S4Error, match=message):
        make()


@pytest.mark.parametrize("rule", ["smallest", "center", "largest"])
def test_the_rule_names_the_subnet_that_must_fit(rule):
    space = plain_space()
    limit = size(space.family, getattr(space, rule))
    space.check_legal(Budget(params=limit, rule=rule))
    with pytest.raises(BudgetError, match=f"its {rule} subnet is too large"):
        space.check_legal(Budget(params=limit - 1, rule=rule))


def test_a_refusal_gives_the_three_sizes_and_the_nearest_legal_shift():
    space = plain_space(embed_dim=32, depth=[7, 8, 9], num_heads=2, mlp_ratio=2)
    with pytest.raises(BudgetError) as refusal:
        space.check_legal(Budget(params=size(space.family, Subnet(32, 5, 2, 2))))
    for subnet in (space.smallest, space.center, space.largest):
        assert f"{size(space.family, subnet):,} parameters" in str(refusal.value)
    assert str(refusal.value).endswith("The nearest legal shift has depth=[4, 5, 6]")
    with pytest.raises(BudgetError, match=r"nearest legal shift has depth=\[10, 11, 12\]"):
        space.check_legal(Budget(min_params=size(space.family, Subnet(32, 12, 2, 2))))
    with pytest.raises(BudgetError, match="No shift nearby is legal"):
        space.check_legal(Budget(params=10))


def test_limits_bound_every_move():
    choices = {"embed_dim": [32, 48], "depth": [2, 3], "num_heads": [2, 3], "mlp_ratio": [1, 2]}
    free = SearchSpace(ViT(), **choices)
    space = SearchSpace(ViT(), limits={"mlp_ratio": 2.5, "depth": 4}, **choices)
    assert set(space.neighbors()) == {move for move in free.neighbors() if move[3] < 1}
    deeper = space.shifted({"depth": 1})
    assert not any(move[1] == 1 for move in deeper.neighbors())
    assert SearchSpace.from_dict(ViT(), deeper.to_dict()) == deeper
    assert space != free
    assert "limits={'depth': 4, 'mlp_ratio': 2.5}" in repr(space)
    with pytest.raises(S4Error, match="depth 5 is above this space's limit of 4"):
        deeper.shifted({"depth": 1})
    with pytest.raises(S4Error, match="did you mean depth"):
        SearchSpace(ViT(), limits={"dept": 4}, **choices)
