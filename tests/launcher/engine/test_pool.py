"""Stage 3's pool: buffers pass from block to block, none is idle at the peak, and no value passes with them."""

import mmap
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from gacc.launcher.cluster import allocator
from gacc.launcher.engine.pool import BufferPool
from gacc.launcher.plan.memory_tracker import MemoryTracker
from gacc.launcher.training.step import Step
from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import DEVICE, _train, configure, on_ranks
from tests.reference import assert_same_run, reference
from tests.toys import WIDTH, Awkward, Deferring

CPU = torch.device("cpu")


def test_a_buffer_goes_to_the_next_taker_of_as_many_bytes():
    pool = BufferPool(CPU)
    with torch.inference_mode():
        first = pool.take(6, torch.float32)
        pool.give(first)
    second = pool.take(12, torch.bfloat16).zero_()
    assert (second.data_ptr(), second.shape, second.dtype) == (first.data_ptr(), (12,), torch.bfloat16)
    assert pool.take(12, torch.bfloat16).data_ptr() != first.data_ptr()


def idle_sizes(pool):
    return [idle.memory.nbytes for idle in pool._idle]


def test_the_pool_frees_what_is_idle_before_it_grows():
    pool = BufferPool(CPU)
    for buffer in [pool.take(size, torch.uint8) for size in (8, 8, 16, 24)]:
        pool.give(buffer)
    pool.release(keep=[8, 24, 32])
    assert idle_sizes(pool) == [8, 24]
    pool.take(16, torch.uint8)
    assert idle_sizes(pool) == []


def test_an_idle_buffer_is_never_alive_beside_the_new_one():
    pool = BufferPool(torch.device("meta"))
    with MemoryTracker() as memory:
        pool.give(pool.take(4096, torch.uint8))
        pool.take(3072, torch.uint8)
    assert memory.take_peak() == 4096


def test_a_buffer_stays_on_the_stream_that_last_used_it():
    with FakeTensorMode(), mock.patch.object(torch.cuda, "current_stream", return_value="compute") as current:
        pool = BufferPool(torch.device("cuda", 0))
        first = pool.take(4, torch.float32)
        pool.give(first)
        again = pool.take(4, torch.float32)
        assert again.untyped_storage() is first.untyped_storage()
        pool.give(again)
        current.return_value = "side"
        assert pool.take(4, torch.float32).untyped_storage() is not first.untyped_storage()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes pages back, and then shows zeros")
@pytest.mark.parametrize("has_large_buffer", [False, True])
def test_released_pages_leave_the_heap_only_for_a_buffer_that_cannot_use_them(has_large_buffer):
    pool = BufferPool(CPU)
    if has_large_buffer:
        pool.take(allocator.LARGEST_MMAP_THRESHOLD, torch.uint8)
    buffer = pool.take(4 * mmap.PAGESIZE, torch.uint8).fill_(1)
    whole_pages = 3 if buffer.data_ptr() % mmap.PAGESIZE else 4
    pool.give(buffer)
    pool.release()
    assert int((buffer == 0).sum()) == (whole_pages * mmap.PAGESIZE if has_large_buffer else 0)


class Viewing(nn.Module):
    """Makes autograd save a transpose, a slice and a detached alias of its weights."""

    def __init__(self, inner):
        super().__init__()
        self.up = nn.Parameter(torch.randn(inner, WIDTH) / (2 * inner**0.5))
        self.down = nn.Linear(inner, WIDTH)
        self.frozen = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3, requires_grad=False)

    def forward(self, x):
        hidden = (x @ self.up.t()).tanh() * self.up[:, 0]
        return x + (self.down(hidden) + hidden @ self.up.detach()) @ self.frozen.t()


class Deep(Deferring, Awkward):
    def __init__(self, inner):
        super().__init__(held_out=3)
        self.inner = inner

    def model(self):
        model = super().model()
        model.blocks = nn.ModuleList(Viewing(inner) for inner in self.inner)
        del model.never
        return model


def keys(inner, more):
    return OPTIMIZERS["sgd"] | {"task._target_": f"{__name__}.Deep", "task.inner": inner, "sharding.stage": 3} | more


def poison(pool):
    """Fills each buffer with NaN as it is given back, so that a read of it, or a wait that is missing, shows."""
    give = pool.give

    def poisoned(buffer):
        buffer.view(torch.uint8).fill_(255)
        give(buffer)

    pool.give = poisoned


def watch_an_update(job):
    """The second update's new buffers, and the idle ones whenever a block or the loss starts, and after the update."""
    pool = job.state.engine._storage.reducer.pool
    model = job.root.model
    idle = []
    micro_batches = job.state.train[0, job.state.train.batch_size]
    Step(job).run(micro_batches, 0)
    for module in (*model.blocks, model.head):
        module.register_forward_pre_hook(lambda *_: idle.extend(idle_sizes(pool)))
    storages = set()
    take = pool.take

    def counted(numel, dtype):
        buffer = take(numel, dtype)
        storages.add(buffer.untyped_storage())
        return buffer

    with mock.patch.object(pool, "take", counted):
        Step(job).run(micro_batches, 1)
    return len(storages), idle + idle_sizes(pool)


def watch_a_stale_view(job):
    """The bytes behind a view of the first block's weight, as each block runs."""
    views = []
    sizes = []
    blocks = job.root.model.blocks
    blocks[0].register_forward_pre_hook(lambda block, _: views.append(block.up.t()))
    for block in blocks:
        block.register_forward_pre_hook(lambda *_: sizes.append(views[0].untyped_storage().nbytes()))
    return sizes


def watch_an_array(job):
    """An array on the second block's weight and a copy of it, and then both as the last block runs."""
    arrays = []
    pairs = []
    blocks = job.root.model.blocks

    def take_array(block, _):
        array = block.up.detach().numpy()
        arrays[:] = array, array.copy()

    blocks[1].register_forward_pre_hook(take_array)
    blocks[-1].register_forward_pre_hook(lambda *_: pairs.append([array.tolist() for array in arrays]))
    return pairs


def watch_nothing(job):
    return None


def _train_poisoned(_, world, cases):
    def poisoning(watch):
        def start(job):
            poison(job.state.engine._storage.reducer.pool)
            return watch(job)

        return start

    return [_train(config, world, poisoning(watch)) for config, watch in cases]


def run(ranks, cases):
    """Rank 0's Result for each (keys, watch)."""
    results = on_ranks(ranks, _train_poisoned, cases[0][0], [(configure(each), watch) for each, watch in cases])[0]
    assert [result.error for result in results] == [None] * len(cases)
    return results


def test_saved_views_follow_their_bucket_and_are_empty_while_it_is_freed():
    plain = keys([5] * 5, {"train.steps": 2})
    (result,) = run(2, [(plain, watch_a_stale_view)])
    assert_same_run(result, reference(plain))
    assert [size > 0 for size in result.seen[:5]] == [True, False, False, False, False]


@pytest.mark.slow
def test_blocks_of_several_sizes_equal_the_reference_under_every_schedule():
    settings = [
        {"accumulation.steps": 2},
        {"sharding.overlap": False, "bucket.overlap": False},
        {"groups.compute_stream": True},
        {"groups.reduce": 3, "groups.broadcast": 2},
        {"activation_checkpointing": True},
        {"sharding.keep_gathered": "backward"},
        {"sharding.keep_gathered": "update", "accumulation.steps": 2},
    ]
    cases = [keys([5, 5, 5, 9, 5, 9, 5], more) for more in settings]
    for case, result in zip(cases, run(3, [(case, watch_nothing) for case in cases]), strict=True):
        assert_same_run(result, reference(case))


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"sharding.embeddings": False},
        {"precision": "bf16", "bucket.reduce_dtype": "bf16"},
        {"sharding.overlap": False, "bucket.overlap": False},
    ],
    ids=str,
)
def test_more_blocks_take_no_more_buffers_and_none_is_idle_in_forward(more):
    cases = [(keys([5] * depth, more | {"train.steps": 1}), watch_an_update) for depth in (5, 9)]
    (few, idle_with_few), (many, idle_with_many) = (result.seen for result in run(2, cases))
    assert 0 < few == many
    assert idle_with_few == idle_with_many == []


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy shares only a CPU's memory")
def test_the_memory_of_a_numpy_array_goes_to_no_other_bucket():
    plain = keys([5] * 5, {})
    (result,) = run(2, [(plain, watch_an_array)])
    assert_same_run(result, reference(plain))
    assert result.seen
    assert all(array == copy for array, copy in result.seen)


@pytest.mark.gpu
def test_on_gpus_a_buffer_is_reused_only_after_its_collectives():
    wide = keys([200_000] * 6, {"accumulation.steps": 2, "train.steps": 2})
    serial = wide | {"groups.compute_stream": True}
    overlapped, in_order = run(2, [(wide, watch_nothing), (serial, watch_nothing)])
    assert_same_run(overlapped, in_order)
