"""Replayed micro-batches give the ordinary run. With no GPU, a tape of torch's ops stands in for a CUDA graph."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gacc.launcher.errors import InputError
from gacc.launcher.strategies import cuda_graphs
from tests import ranks
from tests.ranks import DEVICE, configure, on_ranks, train
from tests.recipes.samples import reviews, write_rows, write_tokenizer
from tests.reference import assert_same_run


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays ops on the same memory with no Python, and refuses a host's read or upload."""

    def __init__(self):
        super().__init__()
        self.calls, self.is_fresh = [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "lift_fresh"):
            raise RuntimeError(f"{func} is not permitted when a stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in () if self.is_fresh else self.calls:  # Recording has done the work once.
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(kept):
                    kept.data.copy_(new)
        self.is_fresh = False


def taped(work):
    with Tape() as tape:
        result = work()
    return tape.replay, result


def with_and_without(config, world, watch=None):
    """The run with graphs, whose `seen` has a list of replays for each graph, and the ordinary one."""
    record, replays = cuda_graphs.RECORDERS.get(DEVICE, lambda: taped)(), []

    def counted(work):
        (replay, result), own = record(work), []
        replays.append(own)
        return lambda: own.append(replay()), result

    cuda_graphs.RECORDERS[DEVICE] = lambda: counted
    graphed, plain = (ranks._train(config.override({"cuda_graphs": on}), world, watch) for on in (True, False))
    assert graphed.error is plain.error is None, graphed.error
    return graphed, plain, list(map(len, replays))


def keys_of(target, **data):
    model = {"layers": 2, "hidden": 16, "heads": 2, "dropout": 0.2}
    own = {"task._target_": f"gacc.recipes.{target}", "task.model": model, "bucket.size_mb": 0.02}
    return own | {"task.data": {"tokenizer": "bytes", "seq_len": 16} | data, "deterministic": True, "eval.every": 2}


@pytest.mark.parametrize(
    ("target", "size", "more", "replays"),
    [
        # The first micro-batch overwrites the gradients and the others add to them, which makes two graphs.
        ("gpt.GptTask", 1, {"batch.size": 6, "accumulation.steps": 3}, [7, 3]),
        ("bert.BertTask", 2, {"batch.size": 7, "accumulation.steps": 2, "scaler": "dynamic"}, [3, 3]),
        ("llama.causal_lm", 2, {"batch.size": 1, "sharding.stage": 0, "lora.rank": 2, "lora.dropout": 0.1}, [3]),
    ],
)
def test_replays_give_the_ordinary_run(tmp_path, target, size, more, replays):
    path = write_rows(tmp_path / "rows.jsonl", reviews(60, 0))
    graphed, plain, counts = on_ranks(size, with_and_without, keys_of(target, path=path) | more)[0]
    assert counts == replays
    assert "CUDA graphs" in graphed.summary
    assert_same_run(graphed, plain, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "data"), [("classify.classifier", {"packing": False}), ("gpt.GptTask", {"mask_documents": True})]
)
def test_batches_of_many_shapes_give_it_too(tmp_path, target, data):
    write_tokenizer(tmp_path / "words", "[CLS]", "[SEP]")
    data = data | {"path": write_rows(tmp_path / "rows.jsonl", reviews(60, 0)), "tokenizer": str(tmp_path / "words")}
    keys = keys_of(target, **data) | {"accumulation.micro_batch": 2, "train.steps": 6}
    graphed, plain, counts = on_ranks(1, with_and_without, keys)[0]
    assert bool(counts) != ("mask_documents" in data)
    assert_same_run(graphed, plain, 1e-6)


def test_each_run_has_a_pool_of_its_own(monkeypatch):
    cuda = mock.MagicMock(graph_pool_handle=object)
    monkeypatch.setattr(cuda_graphs, "torch", mock.Mock(cuda=cuda))
    first, second = (cuda_graphs.RECORDERS["cuda"]() for _ in range(2))
    for record in first, first, second:
        record(lambda: None)
    pools = [call.args[1] for call in cuda.graph.call_args_list]
    assert pools[0] is pools[1] is not pools[2]


def hook(job):
    calls = []
    job.root.model.blocks[0].register_forward_hook(lambda module, *_: calls.append(module.training))
    return calls


def test_a_hook_that_is_added_later_runs_for_every_micro_batch(tmp_path):
    keys = keys_of("gpt.GptTask", path=write_rows(tmp_path / "rows.jsonl", reviews(60, 0)))
    graphed, _, counts = on_ranks(1, with_and_without, keys, hook)[0]
    assert (sum(graphed.seen), counts) == (4, [])


@pytest.mark.parametrize("keys", [{"sharding.stage": 2}, {"pipeline.stages": 2}, {"activation_checkpointing": True}])
def test_what_cannot_be_recorded_is_refused(keys):
    with pytest.raises(InputError, match=f"cuda_graphs=true does not combine with {next(iter(keys))}"):
        configure(keys | {"cuda_graphs": True})


def test_a_users_own_task_is_refused():
    assert "runs no Python" in train(1, {"cuda_graphs": True}, fails=True).error


@pytest.mark.skipif(DEVICE == "cuda", reason="it is about a CPU")
def test_a_cpu_says_that_it_has_no_graphs(tmp_path):
    keys = keys_of("gpt.GptTask", path=write_rows(tmp_path / "rows.jsonl", reviews(60, 0)))
    assert "cuda_graphs has no effect on a CPU" in train(1, keys | {"cuda_graphs": True, "train.steps": 1}).warnings
