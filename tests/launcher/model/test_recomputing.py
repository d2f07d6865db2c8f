"""The second run of a checkpoint draws what its first did, or the run stops."""

import contextlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.utils.checkpoint import checkpoint

from gacc.launcher.assembly.dropout import make_sites
from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks, recomputing
from gacc.launcher.model.dropout import keyed


class Noisy(nn.Module):
    """Its output is the gradient of its sum with respect to the weight, if both runs draw the same noise."""

    def __init__(self, draw):
        super().__init__()
        self.weight, self.draw = nn.Parameter(torch.ones(3, 64)), draw

    def forward(self, x=None):
        return self.weight * self.draw(torch.ones_like(self.weight))


def assert_same_draws(block, out):
    out.sum().backward()
    assert len(out.unique()) > 1
    assert torch.equal(block.weight.grad, out)


class OnGpu(torch.Tensor):
    device = torch.device("cuda", 0)

    def get_device(self):
        return 0


@pytest.fixture
def gpu_generator(monkeypatch):
    """A generator that torch takes for that of a GPU."""
    generator, empty = torch.Generator(), torch.empty
    stand_ins = {
        "_initialized": True,
        "device": lambda _: contextlib.nullcontext(),
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(
        torch, "empty", lambda *size, **keys: OnGpu() if keys.get("device") == "cuda" else empty(*size, **keys)
    )
    return generator


@pytest.mark.parametrize("call", [lambda block, x: block(x=x), lambda block, x: block()], ids=["keyword", "no tensor"])
def test_a_block_with_no_positional_tensor_draws_the_same_on_a_gpu(gpu_generator, call):
    block = Noisy(lambda x: torch.rand(x.shape, generator=gpu_generator))
    blocks.wrap(block, [block], compiled=False, recomputed=True)
    assert_same_draws(block, call(block, OnGpu()))


@pytest.mark.gpu
def test_a_block_called_by_keyword_draws_the_same_on_a_real_gpu():
    block = Noisy(torch.rand_like).cuda()
    blocks.wrap(block, [block], compiled=False, recomputed=True)
    assert_same_draws(block, block(x=torch.ones(1, device="cuda")))


def run_keyed(call):
    """Runs a block with dropout through `call`, checks its gradient, and returns the sites that were left to torch."""
    block = Noisy(F.dropout)
    sites = make_sites(object(), block, [], torch.device("cpu"), fused_attention=False)
    with keyed(sites, object(), {}, (1, 2, 3)):
        out = call(block, torch.ones(1, requires_grad=True))
    assert_same_draws(block, out)
    return list(sites.unkeyed)


def test_a_checkpoint_is_followed_with_no_frame_of_its_own_and_beneath_other_hooks():
    def offloaded(block, x):
        noise = block.weight.sin()  # Saved by the checkpoint, so its second run is needed.
        with torch.autograd.graph.save_on_cpu():
            dropped = block.draw(torch.ones_like(noise))
        return block.weight * dropped + 0 * noise

    assert run_keyed(lambda block, x: checkpoint_by_hooks(block)(x)) == []
    assert run_keyed(lambda block, x: checkpoint(offloaded, block, x, use_reentrant=False)) == []
    assert run_keyed(lambda block, x: checkpoint(block, x, use_reentrant=False, debug=True)) == []


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run, x):
        ctx.run, ctx.x, ctx.generator = run, x, torch.get_rng_state()
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.generator)
            ctx.run(ctx.x).backward(grad)
        return None, None


def test_another_function_around_torchs_checkpoint_leaves_the_masks_to_torch():
    assert run_keyed(lambda block, x: OwnCheckpoint.apply(lambda x: checkpoint(block, x, use_reentrant=True), x))


def rename_in_torch(monkeypatch, name):
    """Puts in place a copy of torch's checkpointing in which `name` is spelt otherwise, and returns its function."""
    original = torch.utils.checkpoint
    source, count = re.subn(rf"\b{name}\b", f"{name}_renamed", Path(original.__file__).read_text())
    assert count
    module = importlib.util.module_from_spec(original.__spec__)
    monkeypatch.setitem(sys.modules, original.__name__, module)
    monkeypatch.setattr(torch.utils, "checkpoint", module)
    exec(compile(source, original.__file__, "exec"), vars(module))
    monkeypatch.setattr(recomputing, "_REENTRANT_FORWARD", module.CheckpointFunction.forward.__code__)
    return module.checkpoint


@pytest.mark.parametrize(("name", "reentrant"), [("gen", False), ("new_frame", False), ("frame", False), ("ctx", True)])
def test_a_renamed_local_of_torchs_changes_nothing(monkeypatch, name, reentrant):
    renamed = rename_in_torch(monkeypatch, name)
    assert run_keyed(lambda block, x: renamed(block, x, use_reentrant=reentrant)) == []


@pytest.mark.parametrize(("name", "reentrant"), [("recompute_fn", False), ("run_function", True)])
def test_a_second_run_that_cannot_be_found_stops_the_run(monkeypatch, name, reentrant):
    renamed = rename_in_torch(monkeypatch, name)
    with pytest.raises(InputError, match="keyed_dropout = False"):
        run_keyed(lambda block, x: renamed(block, x, use_reentrant=reentrant))
