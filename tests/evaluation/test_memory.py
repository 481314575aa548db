import pytest
import torch

import s4ext
from benchmarks.memory import peak_bytes
from s4ext.ops.operands import Layer
from tests.networks import VARIANTS, small_supernet
from tests.targets import needs_gpu, open_target

MIB = 1 << 20
PLACES = [
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
]


@pytest.fixture(autouse=True)
def one_thread():
    """Scratch and batches grow with the threads, and these limits are small."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def peak(supernet, subnets, images, dtype, backend, **options):
    evaluator = s4ext.Evaluator(supernet, dtype, backend, **options)
    pixels = torch.randint(256, (images, 3, 20, 20), generator=torch.Generator().manual_seed(0))
    data = (pixels.to(torch.uint8), torch.zeros(images, dtype=torch.int64))
    chosen = supernet.space.sample(subnets, seed=0)
    # cuBLAS takes a workspace on first use, and keeps it.
    s4ext.Evaluator(supernet, evaluator._float_dtype, "torch").logits(chosen[0], data[0][:2])
    return peak_bytes(lambda: evaluator.accuracy(chosen, data), evaluator.device)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("backend", ["native", "torch", "auto"])
@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_the_limit_is_obeyed_where_it_binds(device, dtype, backend, variant):
    supernet = small_supernet(image_size=24, **variant).to(device)
    limit = 5 * MIB
    assert peak(supernet, 6, 400, dtype, backend, batch_size=400) > limit
    assert peak(supernet, 6, 400, dtype, backend, batch_size=400, memory_limit=limit) <= limit


def test_the_limit_is_obeyed_in_int8():
    supernet, limit = small_supernet(image_size=24), 5 * MIB
    assert peak(supernet, 6, 400, "int8", "native", batch_size=400) > limit
    assert peak(supernet, 6, 400, "int8", "native", batch_size=400, memory_limit=limit) <= limit


def test_more_images_take_no_more_memory():
    supernet = small_supernet()
    few, many = (peak(supernet, 10, n, torch.float32, "native", batch_size=16) for n in (32, 320))
    assert many <= few


def test_more_subnets_take_no_more_memory_than_the_deepest_path_needs():
    supernet = small_supernet(image_size=24)
    peaks = [peak(supernet, n, 64, torch.float32, "native") for n in (200, 2000)]
    assert peaks[1] <= 1.1 * peaks[0]


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_many_int8_siblings_stay_within_a_threads_scratch(activation):
    """The portable kernels have the widest codes."""
    with open_target("portable", torch.float32) as target:
        kernels, x, outs = target.kernels, torch.ones(192, 8), []
        fc1, fc2 = (Layer(kernels.prepare_int8(torch.ones(s))) for s in [(256, 8), (8, 256)])

        def run():
            outs.extend(kernels.mlp(x, fc1, fc2, range(200, 256), activation=activation))

        assert peak_bytes(run, x.device) - sum(out.nbytes for out in outs) <= 2 * MIB
