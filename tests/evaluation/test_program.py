"""The C++ walker: the same bits as the walk in Python, and only for steps that it can run."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.evaluation import backend
from s4ext.evaluation.plan import StepTable, first_shape
from s4ext.evaluation.program import Program, Routines
from s4ext.evaluation.tracing import OPERATIONS
from s4ext.evaluation.walk import walk
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops.kernels import Kernels
from s4ext.steps.mlp import Mlp
from tests.families.test_every_family import SPACES
from tests.networks import random_images, randomise, small_supernet
from tests.reference import assert_same_bits
from tests.targets import PoisonedKernels, threads


def both_walks(supernet, subnets, images, dtype=torch.float32):
    weights = PreparedWeights(supernet, PoisonedKernels(), dtype)
    x = supernet.first_input(random_images(supernet.family, images), dtype)
    (plan,), given = StepTable(supernet, subnets).plans(), x.clone()
    program = Program(plan, first_shape(supernet), Routines.of(supernet, dtype), weights)
    in_cpp = torch.cat([group.clone() for group in program.walk(weights.ops, x)])
    assert torch.equal(x, given)
    return in_cpp, torch.cat(list(walk(plan, weights, x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", SPACES)
def test_every_family_runs_in_cpp_at_any_batch(family, dtype, tmp_path):
    supernet = randomise(s4ext.Supernet(SPACES[family](tmp_path))).eval()
    subnets = supernet.space.sample(6, seed=0)
    # Six images run in lanes, and the others divide each kernel's work.
    for images, mode in ((1, torch.no_grad), (6, torch.inference_mode), (7, torch.no_grad)):
        with threads(2), mode():
            assert_same_bits(*both_walks(supernet, subnets, images, dtype))


@pytest.mark.parametrize("leaves", [1, 31, 32, 33, 64, 70])
def test_logits_come_in_groups(leaves):
    supernet = small_supernet(relative_position=True, pool="mean", moving_qkv_bias=True)
    in_cpp, in_python = both_walks(supernet, supernet.space.all_subnets()[:leaves], 2)
    assert len(in_cpp) == leaves
    assert_same_bits(in_cpp, in_python)


def test_kept_routines_read_the_weights_of_now():
    supernet = small_supernet()
    subnets = supernet.space.sample(5, seed=0)
    both_walks(supernet, subnets, 2)
    assert_same_bits(*both_walks(randomise(supernet, seed=1), subnets, 2))
    supernet.blocks.get_submodule("0.mlp.fc2").weight.data = torch.randn(54, 300)
    assert_same_bits(*both_walks(supernet, subnets, 2))


def test_an_input_of_another_shape_is_refused():
    supernet = small_supernet()
    supernet.preprocessing = replace(supernet.preprocessing, image_size=16)
    with pytest.raises(s4ext.S4Error, match=r"takes \[3, 12, 12\], not \[3, 16, 16\]"):
        s4ext.Evaluator(supernet).logits(supernet.space.center, torch.ones(1, 3, 16, 16).byte())


@dataclass(frozen=True)
class Tampered(Mlp):
    change: object = None

    def run_siblings(self, ops, weights, x, *sizes, **options):
        return [
            self.change(out, x) for out in super().run_siblings(ops, weights, x, *sizes, **options)
        ]


def tampered(change, monkeypatch):
    supernet = small_supernet(pool="mean")
    steps = supernet.steps

    def changed(step):
        return Tampered(**vars(step), change=change) if isinstance(step, Mlp) else replace(step)

    monkeypatch.setattr(supernet, "steps", lambda subnet: tuple(map(changed, steps(subnet))))
    return supernet


MOVES = {
    "its input": lambda out, x: x,
    "a view": lambda out, x: torch.cat([x, out], 2)[..., 3 : 3 + x.shape[2]],
    "a pad": lambda out, x: F.pad(out[:, 1:-2, 1:], (1, 0, 2, 1)).relu_(),
    "a transpose": lambda out, x: out.mT.contiguous().view(out.shape),
}
ARITHMETIC = {
    "a product": lambda out, x: 2 * out,
    "in place": lambda out, x: out.mul_(2),
    "a pad of ones": lambda out, x: F.pad(out[:, 1:], (0, 0, 1, 0), value=1),
    "a constant": lambda out, x: torch.cat([out[:, 1:], torch.ones(len(x), 1, x.shape[2])], 1),
    "a value": lambda out, x: out if out.sum().item() != 0 else x,
    "by the batch": lambda out, x: torch.cat([each[None] for each in out], 0),
}


@pytest.mark.parametrize("change", MOVES.values(), ids=MOVES)
def test_a_step_may_move_its_tensors_about(change, monkeypatch):
    supernet = tampered(change, monkeypatch)
    with threads(3):
        for images in (5, 6):
            assert_same_bits(*both_walks(supernet, supernet.space.sample(12, seed=0), images))


@pytest.mark.parametrize("change", ARITHMETIC.values(), ids=ARITHMETIC)
def test_a_step_that_computes_on_pytorch_is_walked_in_python(change, monkeypatch):
    supernet, walks = tampered(change, monkeypatch), []
    monkeypatch.setattr(backend, "walk", lambda *given: walks.append(1) or walk(*given))
    subnets, images = supernet.space.sample(4, seed=0), random_images(supernet.family, 5)
    logits = s4ext.Evaluator(supernet, torch.float32).logits(subnets, images)
    expected = torch.stack([supernet(images, subnet) for subnet in subnets])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert walks


ZERO = OPERATIONS.index("zero")


@pytest.mark.parametrize(
    ("routine", "call"),
    [
        ([1, 0, 0, 1, ZERO, 1, 1, 1, 4, 1, 1], [0, 0, 1]),
        ([1, 0, 0, 1, ZERO, 1, 0, 1, 2, 1, -1], [0, 0, 1]),
        ([1, 0, 0, 1, ZERO, 1, 0, 9, 4], [0, 0, 1]),
        ([1, 0, 0, 1, ZERO, 2, 0, 1, 4, 1, 1], [0, 0, 1]),
        ([1, 0, 0, 1, ZERO, 1, 0, 1, 4, 1, 1], [0, 0, 2]),
        ([1, 0, 0, 1, ZERO, 1, 0, 1, 4, 1, 1], [99, 0, 1]),
        ([2, 0, 0, 0], [0, 0, 1]),
        ([1, 0, 0, 1, 99], [0, 0, 1]),
    ],
)
def test_a_wrong_program_is_refused_before_it_writes(routine, call):
    def run(routine, call):
        Kernels().run_program(torch.tensor(routine), torch.tensor([call]), tensors)

    tensors = [torch.ones(4), torch.ones(4)]
    with pytest.raises((s4ext.S4Error, IndexError)):
        run(routine, call)
    assert tensors[1].all()
    run([1, 0, 0, 1, ZERO, 1, 0, 1, 4, 1, 1], [0, 0, 1])
    assert not tensors[1].any()


def test_each_lane_stays_within_its_part():
    def run(size, lanes, divided=2):
        routine = torch.tensor([1, 0, 0, 1, ZERO, 1, 1, 1, size, 1, 1])
        Kernels().run_program(routine, torch.tensor([[0, 0, 1]]), tensors, lanes, divided)

    tensors = [torch.ones(6), torch.ones(6)]
    for wrong in [(3, 2), (1, 4), (1, 0), (1, 2, 3)]:
        with pytest.raises(s4ext.S4Error):
            run(*wrong)
    assert tensors[1].all()
    run(1, 2)
    assert tensors[1].tolist() == [1, 0, 1] * 2


def test_lanes_resume_at_the_same_call_after_a_time_slice():
    """Each call shifts a tensor along by one, so a call that is lost or repeated shows."""
    size, count = 1 << 20, 600
    copy = [OPERATIONS.index("copy"), 1, 1, 1, size - 1, 1, 1, 0, 0, 1, size - 1, 1, 1]
    calls = torch.tensor([[0, 0, 1], [0, 1, 0]] * (count // 2))
    tensors = [torch.zeros(2, size), torch.zeros(2, size)]
    tensors[0][:, 1] = 1
    with threads(2):
        Kernels().run_program(torch.tensor([1, 0, 0, 1, *copy]), calls, tensors, 2, 2)
    assert tensors[0].nonzero().tolist() == [[0, 1 + count], [1, 1 + count]]
