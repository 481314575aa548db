"""Whole subnets in int8: near float64, the same bits in any company, and never a fallback."""

import copy
import pickle

import pytest
import torch

import s4ext
from s4ext.evaluation import backend, probe, weights
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.walk import walk
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops import library
from s4ext.ops.int8 import Int8Reference
from s4ext.ops.kernels import Kernels
from tests.evaluation.test_auto import InProcess
from tests.families.test_every_family import SPACES
from tests.networks import CHOICES, random_images, randomise, small_supernet
from tests.reference import assert_same_bits
from tests.targets import needs_gpu

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(scope="module", params=sorted(SPACES))
def supernet(request, tmp_path_factory):
    space = SPACES[request.param](tmp_path_factory.mktemp("family"))
    return randomise(s4ext.Supernet(space)).eval()


@torch.no_grad()
def exact_logits(supernet, subnets, images):
    twin = copy.deepcopy(supernet).double()
    return torch.stack([twin(images, subnet) for subnet in subnets])


@torch.no_grad()
def reference_logits(supernet, subnets, images, dtype):
    """The same rounding to int8, in plain PyTorch."""
    prepared = PreparedWeights(supernet, Int8Reference(), dtype, int8=True)
    plans = (plan for each in subnets for plan in StepTable(supernet, [each]).plans())
    x = supernet.first_input(images, dtype)
    return torch.cat([next(walk(plan, prepared, x)) for plan in plans])


def error(logits, exact):
    return float((logits.cpu() - exact).norm() / exact.norm())


def in_int8(supernet, device="cpu", **options):
    return s4ext.Evaluator(copy.deepcopy(supernet).to(device), "int8", "native", **options)


@pytest.mark.parametrize("device", DEVICES)
def test_every_family_is_near_float64_and_walks_in_cpp(supernet, device, monkeypatch):
    subnets, images = supernet.space.sample(4, seed=0), random_images(supernet.family, 3)
    monkeypatch.delattr(backend, "walk")
    logits = in_int8(supernet, device).logits(subnets, images)
    exact, dtype = exact_logits(supernet, subnets, images), library.fastest_dtype(logits.device)
    allowed = 2 * error(reference_logits(supernet, subnets, images, dtype), exact)
    assert error(logits, exact) < allowed < 0.2
    in_float = s4ext.Evaluator(copy.deepcopy(supernet).to(device), dtype, "native")
    assert not torch.equal(logits, in_float.logits(subnets, images))


def assert_independent_of_the_call(supernet, device):
    subnets, images = supernet.space.sample(8, seed=1), random_images(supernet.family, 3)
    images[0] *= 2
    together = in_int8(supernet, device).logits(subnets, images)
    alone = in_int8(supernet, device, share=False).logits(subnets[:4:-1], images[1:2])
    assert_same_bits(alone.flip(0), together[5:, 1:2])


@pytest.mark.parametrize("device", DEVICES)
def test_other_subnets_and_images_change_no_bit(supernet, device):
    assert_independent_of_the_call(supernet, device)


@pytest.mark.parametrize("name", library.instruction_sets())
def test_nor_do_they_with_merges_and_cuts_within_a_group(name):
    choices = CHOICES | {"mlp_ratio": [1, 5.5, 11], "merged_tokens": [0, 2]}
    with library.using_instruction_set(name):
        assert_independent_of_the_call(small_supernet(choices, merges=True), "cpu")


def test_the_number_of_threads_changes_no_bit():
    supernet = small_supernet({"embed_dim": 200, "depth": 1, "num_heads": 2, "mlp_ratio": [1, 4]})
    subnets, images = supernet.space.all_subnets(), random_images(supernet.family, 9)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(in_int8(supernet).logits(subnets, images))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


def test_blocks_are_packed_once_for_all_slices_and_stems_and_heads_stay_float(monkeypatch):
    supernet, packed, prepare = small_supernet(), [], Kernels.prepare_int8

    def counting(kernels, weight, smoothing):
        packed.append(weight.data_ptr())
        return prepare(kernels, weight, smoothing)

    monkeypatch.setattr(Kernels, "prepare_int8", counting)
    evaluator = pickle.loads(pickle.dumps(s4ext.Evaluator(supernet, torch.int8)))
    evaluator.logits(supernet.space.sample(20, seed=0), random_images(supernet.family, 2))
    matrices = [own for own in evaluator.supernet.blocks.parameters() if own.dim() == 2]
    assert sorted(packed) == sorted(own.data_ptr() for own in matrices)
    assert (evaluator.dtype, evaluator.backend_name) == (torch.int8, "native-cpu")


@pytest.mark.parametrize("refit", [False, True])
def test_smoothing_rescues_a_network_with_outlier_channels(refit, monkeypatch):
    """A norm's gains show them, or a refitted layer's statistics."""
    choices = {"embed_dim": 48, "depth": 2, "num_heads": 3, "mlp_channels": 96}
    supernet = small_supernet(choices, by_channels=True, refit=refit)
    for name, tensor in supernet.blocks.state_dict().items():
        if ".norm" in name:
            tensor[:2] *= 100
        elif name.endswith(("qkv.weight", "fc1.weight")):
            tensor[:, :2] /= 100
        elif name.endswith("covariance"):
            tensor[:2, :2] *= 100**2
    subnets, images = [supernet.space.largest], random_images(supernet.family, 8)
    exact = exact_logits(supernet, subnets, images)
    smoothed = error(in_int8(supernet).logits(subnets, images), exact)
    monkeypatch.setattr(weights, "smoothing", lambda *_: None)
    assert smoothed < error(in_int8(supernet).logits(subnets, images), exact) / 3


def test_zero_weights_score_and_weights_that_are_not_finite_raise():
    supernet = small_supernet()
    subnets, images = [supernet.space.largest], random_images(supernet.family, 4)
    tensors = supernet.state_dict()
    for name in ("0.mlp.fc1.weight", "1.norm1.weight", "1.norm1.bias", "2.attn.proj.weight"):
        tensors[f"blocks.{name}"].zero_()
    exact = exact_logits(supernet, subnets, images)
    assert error(in_int8(supernet).logits(subnets, images), exact) < 0.05
    tensors["blocks.1.mlp.fc1.weight"][0, 0] = torch.nan
    with pytest.raises(s4ext.S4Error, match=r"not finite in torch\.int8"):
        in_int8(supernet).accuracy(subnets, (images, torch.arange(4)))


class TestAuto:
    SUPERNET = small_supernet({"embed_dim": 24, "depth": 2, "num_heads": 2, "mlp_ratio": [1, 2]})

    @pytest.fixture(autouse=True)
    def probed(self, tmp_path, monkeypatch):
        monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path))
        return InProcess(monkeypatch)

    def logits(self, evaluator):
        space = self.SUPERNET.space
        return evaluator.logits(space.all_subnets(), random_images(space.family, 4))

    def test_it_checks_the_int8_kernels_and_runs_no_others(self, probed):
        probed.torch_seconds, evaluator = (
            lambda _: 0.1,
            s4ext.Evaluator(self.SUPERNET, "int8", "auto"),
        )
        assert_same_bits(self.logits(evaluator), self.logits(in_int8(self.SUPERNET)))
        assert (evaluator.backend_name, evaluator.choices) == ("native-cpu", None)
        trials = [trial for job in probed.jobs for trial in job["trials"] if trial[0].is_int8]
        assert {(shape.operator, *who) for shape, _, who in trials} == {
            ("attention", "native"),
            ("mlp", "native"),
        }

    def test_a_kernel_that_ignores_the_smoothing_is_an_error(self, monkeypatch):
        prepare = Kernels.prepare_int8

        def unsmoothed(kernels, weight, smoothing):
            return prepare(kernels, weight * smoothing)

        monkeypatch.setattr(Kernels, "prepare_int8", unsmoothed)
        evaluator = s4ext.Evaluator(self.SUPERNET, "int8", "auto")
        for _ in range(2):
            with pytest.raises(s4ext.BackendError, match=r"failed their check .* int8 \(the error"):
                self.logits(evaluator)

    def test_a_check_that_cannot_run_is_an_error(self, monkeypatch):
        monkeypatch.setattr(probe, "run_child", lambda job: ([], 1, "OSError: the card is busy"))
        with pytest.raises(s4ext.BackendError, match=r"could not check .*the card is busy"):
            self.logits(s4ext.Evaluator(self.SUPERNET, "int8", "auto"))
