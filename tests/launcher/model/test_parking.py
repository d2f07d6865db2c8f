"""A recomputed block's input leaves the device, and comes back a block ahead."""

import copy
import gc
import importlib
import weakref

import pytest
import torch
from torch import nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks, host_pages, parking
from gacc.launcher.model.host_pages import LARGE, SMALL
from gacc.ops.link import Lane

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x, table=1.0, gain=1.0):
        if isinstance(x, tuple):
            x = x[0] * x[1]["same"]
        return self.layer(x * table).tanh() * gain


class Watched(host_pages.Pool):
    def __init__(self, pinned=False):
        self.grown, self.taken, self.out = [], 0, 0
        super().__init__(pinned, self.grown.append)

    def take(self, size):
        self.taken += 1
        self.out += 1
        return super().take(size)

    def give_back(self, pages):
        self.out -= 1
        super().give_back(pages)


def twins(device=CPU, width=8, recomputed=True):
    plain = nn.ModuleList(Block(width) for _ in range(3)).to(device)
    parked = copy.deepcopy(plain)
    pool = Watched(device.type == "cuda")
    blocks.wrap(parked, list(parked), False, recomputed, parking.Parking(device, pool))
    return plain, parked, pool


def assert_same_gradients(actual, expected):
    torch.testing.assert_close([p.grad for p in actual.parameters()], [p.grad for p in expected.parameters()])


def chain(model, x, call=lambda block, x: block(x), seen=None):
    for block in model:
        if seen is not None:
            seen.append(weakref.ref(x.untyped_storage()))
        x = call(block, x)
    return x.square().sum()


TABLE = torch.linspace(0, 1, 8)
CALLS = {
    "positional": lambda block, x: block(x),
    "keyword": lambda block, x: block(x=x),
    "nested": lambda block, x: block((x, {"same": x})),
    "with a table and a parameter": lambda block, x: block(x, TABLE, gain=block.layer.bias[:1]),
    "strided": lambda block, x: block(x.mT.contiguous().mT[1:]),
}


@pytest.fixture
def without_collections():
    """A reference cycle would keep memory until some later collection."""
    importlib.import_module("torch._dynamo")  # The first checkpoint would, which leaves cycles.
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("recomputed", [True, "selective"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_input_is_parked_once_and_freed(call, recomputed, without_collections):
    plain, parked, pool = twins(recomputed=recomputed)
    chain(plain, torch.ones(5, 2, 8).cumsum(0), call).backward()
    seen = []
    loss = chain(parked, torch.ones(5, 2, 8).cumsum(0), call, seen)
    assert [storage() for storage in seen] == [None] * 3
    assert (pool.taken, pool.out) == (3, 3)
    loss.backward()
    assert pool.out == 0
    assert_same_gradients(parked, plain)


def test_a_trained_input_that_the_blocks_share_is_parked_once():
    plain, parked, pool = twins()
    for model in (plain, parked):
        shared = model[0].layer.bias.exp()
        chain(model, shared * torch.ones(2, 8), lambda block, x, shared=shared: block(x, shared)).backward()
    assert pool.taken == 3 + 1
    assert_same_gradients(parked, plain)


def test_an_input_is_fetched_while_the_block_after_it_runs(monkeypatch):
    _, parked, _ = twins()
    loss = chain(parked, torch.ones(2, 8))
    events = []
    copy_ = Lane.copy
    monkeypatch.setattr(Lane, "copy", lambda *args: events.append("fetch") or copy_(*args))
    for number, block in enumerate(parked):
        block.layer.register_forward_pre_hook(lambda *_, number=number: events.append(number))
    loss.backward()
    assert events == ["fetch", "fetch", 2, "fetch", 1, 0]


def test_micro_batches_in_flight_and_of_other_lengths_reuse_the_pages():
    plain, parked, pool = twins()
    rows = SMALL // 32
    for lengths in [(2 * rows + 1, rows), (rows - 5, 3 * rows), (7, rows + 9)]:
        for model in (plain, parked):
            losses = [chain(model, torch.linspace(-1, 1, 8 * length).view(-1, 8)) / length for length in lengths]
            for loss in losses:
                loss.backward()
    assert pool.grown == [3 * SMALL] * 3 + [SMALL] * 3
    assert_same_gradients(parked, plain)


def test_a_frozen_block_at_the_bottom_parks_nothing():
    model = nn.ModuleList([Block().requires_grad_(False), Block()])
    pool = Watched()
    blocks.wrap(model, list(model), False, True, parking.Parking(CPU, pool))
    chain(model, torch.ones(2, 8)).backward()
    assert pool.taken == 1


def test_pages():
    assert host_pages.page_sizes(2 * LARGE + SMALL + 1) == [LARGE, LARGE, SMALL, SMALL]


def test_a_second_derivative_and_a_graph_that_is_dropped():
    plain, parked, pool = twins()
    for model in (plain, parked):
        x = torch.ones(2, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(chain(model, x), x, create_graph=True)
        slope.square().sum().backward()
        chain(model, x)
    del slope
    assert pool.out == 0
    assert_same_gradients(parked, plain)


def test_a_block_that_changes_a_nested_input_is_refused():
    _, parked, _ = twins()
    parked[0].layer.register_forward_pre_hook(lambda *_: (x.add_(1), None)[1])
    x = torch.ones(2, 8)
    with pytest.raises(InputError, match="changes its input in place"):
        CALLS["nested"](parked[0], x)


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["compute", "side"])
def test_on_a_gpu_neither_stream_overtakes_the_other_and_the_host_never_waits(slow, monkeypatch):
    device = torch.device("cuda", 0)
    plain, parked, pool = twins(device, width=1024)
    copy_ = Lane.copy

    def delayed(lane, pairs):
        pairs = list(pairs)
        assert all(x.is_cuda or x.is_pinned() for pair in pairs for x in pair)
        with torch.cuda.stream(lane._stream if slow == "side" else torch.cuda.current_stream()):
            torch.cuda._sleep(20_000_000)
        return copy_(lane, pairs)

    monkeypatch.setattr(Lane, "copy", delayed)
    for length in (9000, 300, 8500):
        x = torch.randn(length, 1024, device=device)
        (chain(plain, x) / length).backward()
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = chain(parked, x) / length
            held = torch.cuda.memory_allocated() - before
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert held < 1.5 * x.nbytes  # The last output, and no input.
    assert pool.out == 0
    assert_same_gradients(parked, plain)
