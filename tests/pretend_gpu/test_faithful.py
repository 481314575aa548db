"""What the pretend GPU claims about CUDA. A real card runs these too, and so checks the claims."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import s4ext
from s4ext.ops import sliced_linear
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import Layer
from tests.targets import needs_gpu

pytestmark = needs_gpu
CARD = torch.device("cuda", 0)


def evaluated(code):
    host = torch.arange(4.0)
    names = {"host": host, "card": host.cuda(), "index": torch.tensor([1, 0])}
    return eval(code, {"torch": torch, "np": np, "F": F, "copy": copy, **names})


@pytest.mark.parametrize(
    "code",
    [
        "card + host",
        "card @ host",
        "torch.cat([card, host])",
        "torch.stack([card[0], host[0]])",
        "host[0].add_(card[0])",
        "torch.add(card, card, out=host)",
        "torch.where(host > 0, card, card)",
        "torch.equal(card, host)",
        "host[index.cuda()]",
        "host[card > 0]",
        "card.index_select(0, index)",
        "card.gather(0, index)",
        "card.__setitem__(index, host[:2])",
        "F.cross_entropy(card.view(2, 2), index)",
        "setattr(card.requires_grad_(), 'grad', host)",
        "torch.rand(2, device='cuda', generator=torch.Generator())",
        "torch.randperm(2, generator=torch.Generator('cuda'))",
        "card.normal_(generator=torch.Generator())",
        "torch.Generator('cuda').set_state(torch.get_rng_state())",
        "card.numpy()",
        "np.asarray(card)",
        "card.pin_memory()",
        "card.long().view(2, 2) @ card.long().view(2, 2)",
        "F.layer_norm(card.bfloat16(), [4], card, card)",
        "torch.zeros(1, device=f'cuda:{torch.cuda.device_count()}')",
    ],
)
def test_what_cuda_refuses(code):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cuda|RNG state|scalar type"):
        evaluated(code)


@pytest.mark.parametrize(
    ("code", "device"),
    [
        ("card * host[1]", "cuda:0"),
        ("card[index]", "cuda:0"),
        ("card[1:].view(3, 1).T", "cuda:0"),
        ("card.max(0).indices", "cuda:0"),
        ("card.copy_(host)", "cuda:0"),
        ("host.to(card)", "cuda:0"),
        ("host.to('cuda', torch.float16)", "cuda:0"),
        ("host.to(device=0)", "cuda:0"),
        ("card.to(torch.int64)", "cuda:0"),
        ("card.new_zeros(0)", "cuda:0"),
        ("torch.as_tensor(np.ones(2), device='cuda')", "cuda:0"),
        ("torch.tensor([1], device='cuda')", "cuda:0"),
        ("copy.deepcopy(card)", "cuda:0"),
        ("torch.vmap(torch.sin)(card)", "cuda:0"),
        ("host", "cpu"),
        ("host.copy_(card)", "cpu"),
        ("host.expand_as(card)", "cpu"),
        ("host[index.cuda()[0]]", "cpu"),
        ("card.cpu()", "cpu"),
        ("card.to(host)", "cpu"),
        ("torch.zeros_like(card, device='cpu')", "cpu"),
        ("card.to('meta')", "meta"),
    ],
)
def test_where_a_result_is(code, device):
    result = evaluated(code)
    assert result.device == torch.device(device)
    assert (result.is_cuda, result.is_cpu) == (device == "cuda:0", device == "cpu")


def test_a_move_copies():
    host = torch.zeros(2)
    card = host.cuda().add_(1)
    card.cpu().add_(1)
    assert host.tolist() == [0, 0] and card.tolist() == [1, 1] and card.cuda() is card


def test_the_default_device():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.is_cuda and torch.tensor(1).is_cuda
    assert torch.ones(1).is_cpu


def test_gradients_are_where_their_tensors_are():
    host, card = torch.ones(2, requires_grad=True), torch.ones(2, device="cuda", requires_grad=True)
    (host.cuda() * card * 3).sum().backward()
    found = torch.autograd.grad(host.cuda() + card, [host, card], torch.ones_like(card))
    assert [each.is_cuda for each in (host.grad, card.grad, *found)] == [False, True] * 2
    assert host.grad.tolist() == [3, 3]


@pytest.mark.parametrize("moment", ["exp_avg", "step"])
def test_an_optimiser_refuses_state_on_the_host(moment):
    layer = torch.nn.Linear(2, 2).cuda()
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    layer(torch.ones(2, device="cuda")).sum().backward()
    optimizer.step()
    for state in optimizer.state.values():
        assert state[moment].is_cuda
        state[moment] = state[moment].cpu()
    with pytest.raises(RuntimeError, match="device"):
        optimizer.step()


def test_the_card_has_a_random_stream_of_its_own():
    def draws():
        return torch.rand(4, device="cuda").tolist(), F.dropout(torch.ones(64).cuda()).tolist()

    with torch.random.fork_rng():
        torch.manual_seed(1)
        on_host, first = torch.get_rng_state(), draws()
        assert torch.equal(torch.get_rng_state(), on_host) and torch.rand(4).tolist() != first[0]
        torch.default_generator.manual_seed(1)
        assert draws() != first
        torch.cuda.default_generators[0].manual_seed(1)
        state = torch.cuda.get_rng_state()
        assert draws() == first
        torch.cuda.set_rng_state(state)
        assert draws() == first
    own = torch.Generator("cuda").manual_seed(1)
    assert isinstance(own, torch.Generator) and own.device.type == "cuda"
    assert torch.rand(4, device="cuda", generator=own).tolist() == first[0]


def test_autocast_goes_by_the_device():
    host, card = torch.ones(2, 2), torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert ((card @ card).dtype, (host @ host).dtype) == (torch.bfloat16, torch.float32)
        assert F.layer_norm(card @ card, [2], card[0], card[0]).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert ((card @ card).dtype, (host @ host).dtype) == (torch.float32, torch.bfloat16)


def test_pinned_memory():
    assert torch.ones(2).pin_memory().is_pinned() and not torch.ones(2).is_pinned()
    assert torch.empty(2, pin_memory=True).is_pinned()
    assert next(iter(DataLoader(torch.ones(2), pin_memory=True))).is_pinned()


def test_files(tmp_path):
    card, path, pickled = torch.arange(3, device="cuda"), tmp_path / "file", io.BytesIO()
    save_file({"x": card}, path)
    assert torch.equal(load_file(path)["x"], torch.arange(3))
    assert torch.equal(load_file(path, "cuda:0")["x"], card)
    torch.save(card, pickled)
    assert torch.load(io.BytesIO(pickled.getvalue())).is_cuda
    assert torch.load(io.BytesIO(pickled.getvalue()), "cpu").is_cpu


def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    view = torch.empty(4096, dtype=torch.uint8, device="cuda")[:1]
    assert torch.cuda.memory_allocated() == before + 4096
    del view
    assert torch.cuda.memory_allocated() == before == torch.cuda.max_memory_allocated() - 4096
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def test_a_graph_replays_on_the_tensors_that_it_captured():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (2 * x + 1)[1:]
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [7]


def test_threads_and_child_processes_have_the_card():
    card = torch.ones(1, device="cuda")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: (card + 1).device).result() == CARD
    code = "import torch; print(torch.ones(1).cuda().device)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cuda:0\n"


def test_a_forked_worker_cannot_use_the_card():
    loader = DataLoader(torch.ones(2).cuda(), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match=r"initializ"):
        list(loader)


def test_the_native_operators_are_the_cuda_ones():
    x = torch.ones(8, 8, device="cuda")
    assert sliced_linear(x.half(), x.half(), None, 2).tolist() == [[8, 8]] * 8
    with pytest.raises(s4ext.S4Error, match="CUDA kernels take bfloat16 and float16"):
        sliced_linear(x, x, None, 2)
    with pytest.raises(s4ext.S4Error, match="cpu"):
        Kernels().linear(x.half(), Layer(x.half().cpu(), None), 2)
