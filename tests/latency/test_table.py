import json
import pickle
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch

import s4ext
from s4ext import Budget, LatencyTable, S4Error, SearchSpace, Target, ViT, profile
from s4ext.latency import coverage
from s4ext.latency.kinds import anonymous, described
from s4ext.latency.pieces import StepPiece
from s4ext.times import latency_limit, parse_time, time_text
from tests.families.backbones import tiny_backbone

pytestmark = pytest.mark.filterwarnings("error::s4ext.S4Warning")

SMALL = {"image_size": 32, "patch_size": 4, "head_dim": 8, "num_classes": 5}
CHOICES = {"embed_dim": [16, 32], "depth": [1, 2], "num_heads": [1, 3], "mlp_ratio": [1, 2, 4]}


def vit(choices=None, **options):
    return SearchSpace(ViT(**SMALL | options), **CHOICES | (choices or {}))


def convolved():
    return vit(stem_channels=[4, 6]).extended(image_size=[16, 32])


def shrinking():
    """Tens of thousands of distinct steps."""
    family = ViT(**SMALL, by_channels=True, refit=True)
    blocks = {"num_heads": list(range(7)), "mlp_channels": list(range(0, 193, 8))}
    space = SearchSpace(family, embed_dim=[24, 32, 40, 48], depth=3, **blocks)
    return space.extended(image_size=[16, 24, 32], merged_tokens=list(range(33)))


def swin():
    family = s4ext.Swin(image_size=32, num_classes=5, num_heads=(1, 2, 2, 4), window_size=3)
    return SearchSpace(family, embed_dim=[4, 8], depth=[1, 2], mlp_ratio=[1, 3])


def shunted():
    family = s4ext.Shunted(image_size=32, num_classes=5)
    return SearchSpace(family, embed_dim=[4, 8], depth=1, mlp_ratio=[1, 2])


def ladder(folder):
    family = s4ext.LadderDecoder(backbone=tiny_backbone(folder), num_classes=5, head_dim=8)
    return SearchSpace(family, embed_dim=[16, 40], depth=[1, 3], mlp_ratio=[1, 3])


def errors(table, machine, space, count=100):
    encoding = space._encoding
    subnets = list(s4ext.Subnets(encoding, encoding.random(count, np.random.default_rng(5))))
    true = np.array([machine.true(space.family, subnet) for subnet in subnets])
    return np.abs(table.predict(space.family, subnets) / true - 1)


@pytest.mark.parametrize(
    "build", [lambda: vit(relative_position=True), convolved, swin, shunted, ladder], ids="acsdl"
)
def test_every_family_is_predicted_from_steps_that_run_alone(build, machine, tmp_path):
    space = build(tmp_path) if build is ladder else build()
    table = profile(space, Target(batch_size=2))
    assert errors(table, machine, space).max() < 0.04
    for piece in (each for each in machine.exported if isinstance(each, StepPiece)):
        assert piece(*piece.inputs)[0].numel() == 2 * piece.step.output_elements


def test_a_large_space_is_interpolated_on_a_noisy_machine(machine):
    space, machine.noise = shrinking(), 0.25
    table = profile(space)
    table.check(space)
    assert len(machine.exported) < 170
    assert errors(table, machine, space).max() < 0.04
    assert len(json.dumps(table.to_dict())) < 20_000


@pytest.mark.parametrize("merges", [[0, 1, 2, 5, 9], [0, 3, 6, 40], [2, 4, 7, 8]])
def test_the_ends_of_the_axes_bound_every_step_of_a_merging_space(merges):
    def bounds(steps):
        kinds = {}
        for own in map(described, {anonymous(step): step for step in steps}.values()):
            kinds.setdefault(own.kind, []).append(own.sizes)
        return {kind: [*np.min(own, 0), *np.max(own, 0)] for kind, own in kinds.items()}

    family = ViT(**SMALL, by_channels=True)
    space = SearchSpace(family, embed_dim=8, depth=[2, 3], num_heads=[0, 1, 2, 3], mlp_channels=4)
    space = space.extended(image_size=[12, 16, 24], merged_tokens=merges)
    with mock.patch.object(coverage, "_DRAWS", 0):
        assert bounds(coverage.distinct_steps(space)) == bounds(space.distinct_steps())


def test_shares_draws_and_the_cheapest_are_those_of_brute_force(machine):
    space = vit()
    table, everything = profile(space), list(space.all_subnets())
    times = np.array([sum(map(table.microseconds, space.family.steps(s))) for s in everything])
    chances = np.array([1 / 4 / 6**subnet.depth for subnet in everything])
    params = space.family.count_params(everything)
    for limit, most in product(np.quantile(times, [0, 0.3, 0.8]).astype(int), [None, 9000]):
        budget = Budget(params=most, latency=f"{limit}us", latency_table=table)
        fits = (times <= limit) & (params <= (most or np.inf))
        fitting = {subnet for subnet, own in zip(everything, fits, strict=True) if own}
        assert space.share_within(budget) == pytest.approx(chances[fits].sum())
        assert set(space.all_subnets(budget)) == fitting >= set(space.sample(50, budget=budget))
    found = s4ext.evolve(space, budget, space.family.count_macs, 2, 5)
    assert found.best in fitting
    assert found.winner.other_costs == {"latency": times[everything.index(found.best)]}
    assert pickle.loads(pickle.dumps(budget)) == budget
    with pytest.raises(
        s4ext.BudgetError, match=r"'0.01 ms'.*smallest has .* a latency of 0.\d+ ms"
    ):
        space.sample(1, budget=Budget(latency="10us", latency_table=table))


def test_what_was_not_timed_is_refused_by_name(machine):
    table = profile(vit())
    for covered in (vit({"embed_dim": [24], "depth": [9]}), vit(num_classes=100), vit(refit=True)):
        table.check(covered)
    for space, message in [
        (vit({"num_heads": [2, 4]}), r"Attention with units of 2 to 4 \(it has 1 to 3\)"),
        (vit(image_size=16), r"Mlp with tokens of 17 \(it has 65\)"),
        (vit(activation="silu"), r"every Mlp\(.*activation=silu"),
        (vit(pre_norm=True), "Stem with tensors"),
        (swin(), "every NarrowHeads"),
    ]:
        with pytest.raises(S4Error, match=f"does not cover this space.*{message}.*s4ext profile"):
            table.check(space)
        with pytest.raises(S4Error, match="does not cover a subnet"):
            space.share_within(Budget(latency="1s", latency_table=table))


def test_moves_cover_each_space_that_they_reach(machine):
    space = vit()
    with pytest.raises(S4Error, match="the exploration can move to"):
        profile(space).check(space, moves=1)
    table = profile(space, moves=2)
    for first in space.neighbors().values():
        table.check(first, moves=1)


def test_the_file_reads_back_and_damage_is_named(machine, tmp_path):
    table, path = profile(vit(), Target("ONNX", threads=3)), tmp_path / "table.json"
    table.save(path)
    assert LatencyTable.load(path) == table
    assert table.target == Target("onnxruntime", "cpu", 1, 3)
    contents, text = table.to_dict(), path.read_text()
    path.write_text(text, encoding="utf-16")
    assert LatencyTable.load(path) == table
    kind = next(iter(contents["steps"].values()))
    for changed, message in [
        (text[:-9], "not whole JSON"),
        ("[1]", "is no latency table"),
        (json.dumps(contents | {"format": 3}), "upgrade s4ext"),
        (json.dumps(contents | {"format": 2}), "damaged at target"),
        (text.replace("onnxruntime", "tvm"), "damaged at target"),
        (text.replace('"threads": 3', '"threads": null'), "damaged at target"),
        (json.dumps(contents | {"steps": {"a": kind | {"timed": [[1]]}}}), "damaged at steps.a"),
        (text.replace("]]", ", NaN]]"), "damaged at steps"),
    ]:
        path.write_text(changed)
        with pytest.raises(S4Error, match=message):
            LatencyTable.load(path)


def test_a_table_that_misses_its_own_models_warns(machine):
    space = vit()
    machine.slowdown = lambda subnet: 0.3 if subnet == space.largest else 1
    with pytest.warns(s4ext.S4Warning, match="off by"):
        profile(space)


def test_long_spells_at_half_speed_are_waited_out(machine):
    space, machine.is_slow = vit(), lambda now: now % 5 < 4.2
    assert errors(profile(space), machine, space).max() < 0.04
    for subnet in space.sample(5):
        machine.now += 1.1
        assert s4ext.measure(space.family, [subnet]) == [round(machine.true(space.family, subnet))]
    machine.is_slow = lambda now: True
    with pytest.warns(s4ext.S4Warning, match="the machine was busy"):
        profile(space)


def test_threads_and_random_numbers_are_left_alone(machine):
    threads, state, during = torch.get_num_threads(), torch.get_rng_state(), []
    profile(
        vit(),
        Target(threads=threads + 1),
        on_step=lambda *_: during.append(torch.get_num_threads()),
    )
    assert set(during) == {threads + 1}
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


def test_times_need_their_unit():
    assert [parse_time(each) for each in ("20ms", " 0.02 S", "20000µs", "20.0009ms")] == [
        20_000
    ] * 4
    assert [latency_limit(each) for each in (".5s", "50.0 %")] == ["500ms", "50%"]
    assert [time_text(each) for each in (7, 1234, 20_440, 100_000)] == [
        *("0.007 ms", "1.23 ms", "20.4 ms", "100 ms")
    ]
    for wrong in (20, 0.5, "20", "20m", "-1ms", "0ms", "0%", "1,5ms", "nanms", True):
        with pytest.raises(s4ext.BudgetError, match="such as 20ms"):
            latency_limit(wrong)
    with pytest.raises(s4ext.BudgetError, match="needs latency_table"):
        Budget(latency="20ms")
