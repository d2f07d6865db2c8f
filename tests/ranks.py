"""Runs training on real ranks, forked from a server that has already imported torch."""

import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from gacc.launcher.assembly.job import build_job
from gacc.launcher.cluster.join import join, leave
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.config.load import from_dict
from gacc.launcher.engine.interface import is_sharded, local_part
from gacc.launcher.errors import GaccError
from gacc.launcher.training.run import Run

DEVICE = os.environ.get("GACC_TEST_DEVICE", "cpu")

CHOICES = {
    "optimizer": {"adamw": "AdamW", "lamb": "Lamb", "muon": "Muon", "sgd": "Sgd"},
    "schedule": {"constant": "Constant", "linear": "Linear", "cosine": "Cosine", "poly": "Poly", "wsd": "Wsd"},
    "scaler": {"none": "NoScaler", "static": "StaticScaler", "dynamic": "DynamicScaler"},
}

DEFAULTS = {
    "task._target_": "tests.toys.Awkward",
    "device": DEVICE,
    "precision": "fp32",
    "train.steps": 4,
    "batch.size": 7,
    "data.shuffle": False,
    "bucket.size_mb": 0.001,
    "launch.timeout_s": 60 if DEVICE == "cpu" else 300,  # Ranks that share a GPU wait for their turn on it.
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["gacc.launcher.training.run", "gacc.ops.kernels.passes", "torch._dynamo", "pytest"])


def configure(keys):
    """A Config from dotted keys, where `optimizer="lamb"` and the like choose a class."""
    tree = {}
    for key, value in (DEFAULTS | keys).items():
        if key in CHOICES:
            module = "gacc.ops.optimizers" if key == "optimizer" else f"gacc.launcher.strategies.{key}"
            key, value = f"{key}._target_", f"{module}.{CHOICES[key][value]}"
        *parents, last = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return from_dict(tree)


def _rank(folder, rank, size, per_node, config, function, arguments):
    gc.freeze()  # A full collection would copy every page of the server's objects, which takes longer than the run.
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, as in gacc's own ranks.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    local_rank = rank % per_node
    if DEVICE == "cuda" and torch.cuda.device_count() < size:
        # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", CUDA_VISIBLE_DEVICES="0")
    try:
        place = Placement(rank=rank, size=size, local_rank=local_rank, local_size=per_node, store=folder / "store")
        world = join(place, config)
        torch.save(function(config, world, *arguments), folder / f"{rank}.pt")
        leave(world)
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def on_ranks(size, function, keys, *arguments, per_node=None):
    """The results of `function(config, world, *arguments)` on each rank."""
    if DEVICE == "cuda" and torch.cuda.device_count() < size and not os.environ.get("GACC_TEST_SHARE_GPU"):
        pytest.skip(f"needs {size} GPUs, or GACC_TEST_SHARE_GPU=1 to put all the ranks on one")
    config = configure(keys)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _context.Process(target=_rank, args=(folder, rank, size, per_node or size, config, function, arguments))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            while (running := [p.sentinel for p in processes if p.exitcode is None]) and not any(
                p.exitcode for p in processes
            ):
                multiprocessing.connection.wait(running, 1)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if any(codes):
            errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
            raise RuntimeError(f"ranks ended with {codes}\n{errors}")
        return [torch.load(folder / f"{rank}.pt", "cpu", weights_only=False) for rank in range(size)]


@dataclass
class Result:
    rows: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    """The model's `state_dict()`, with fp32 masters in place of the working weights."""
    working: dict = field(default_factory=dict)
    moments: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    error: str | None = None
    seen: object = None

    def write(self, row):
        self.rows.append(row)

    def column(self, name, kind="train"):
        return [row[name] for row in self.rows if row["kind"] == kind]


class _Keep(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self.emit = lambda record: messages.append(record.getMessage())


def gathered(job, tensor):
    """A copy of a tensor, put together from the ranks' shards at stage 3. Every rank of the group must call it."""
    if not is_sharded(tensor):
        return tensor.detach().cpu().clone()
    offset, part = local_part(tensor)
    flat = part.new_zeros(tensor.numel())
    flat[offset : offset + len(part)] = part
    job.state.engine.group.all_reduce(flat).wait()
    return flat.view(tensor.shape).cpu()


def snapshot(job, result):
    job.state.engine.wait()
    own = {name: gathered(job, x) for name, x in job.root.model.state_dict(keep_vars=True).items()}
    result.working = {name: x for part in reversed(job.world.gather(own)) for name, x in part.items()} | own
    trained = job.state.shard.rules
    result.weights = {name: x.float().clone() if name in trained else x for name, x in result.working.items()}
    pieces = [
        (p.name, p.offset, p.master.cpu().clone(), {kind: x.cpu().clone() for kind, x in p.moments.items()})
        for p in job.state.shard.pieces
    ]
    for name, offset, master, moments in (piece for part in job.world.gather(pieces) for piece in part):
        result.weights[name].view(-1)[offset : offset + len(master)] = master
        for kind, moment in moments.items():
            whole = result.moments.setdefault(f"{name}/{kind}", torch.zeros(result.weights[name].numel()))
            whole[offset : offset + len(moment)] = moment


def _train(config, world, watch):
    result = Result()
    logging.getLogger("gacc").addHandler(keep := _Keep(result.warnings))
    job = None
    try:
        job = build_job(config, world)
        result.summary = job.summary
        result.seen = watch(job) if watch else None
        Run(job, result, None).run()
    except GaccError as error:
        result.error = str(error)
    logging.getLogger("gacc").removeHandler(keep)
    if job is not None:
        snapshot(job, result)
    return result


def _train_each(config, world, configs):
    return [_train(each, world, None) for each in configs]


def train_each(size, runs):
    """Rank 0's Result for each set of keys. The ranks start only once."""
    results = on_ranks(size, _train_each, runs[0], [configure(keys) for keys in runs])[0]
    errors = [result.error for result in results]
    assert errors == [None] * len(runs), errors
    return results


def train_all(size, keys, watch=None, per_node=None):
    """Each rank's Result. `watch(job)` runs before training, and what it returns becomes `seen`."""
    return on_ranks(size, _train, keys, watch, per_node=per_node)


def train(size, keys, watch=None, per_node=None, fails=False):
    """Rank 0's Result, once it is clear that all the ranks ended with the same working weights."""
    first, *others = train_all(size, keys, watch, per_node)
    assert (first.error is not None) == fails, first.error
    for other in others:
        assert other.error == first.error
        if not fails:  # A rank's own copy stands in for those of the others.
            torch.testing.assert_close(other.working, first.working, rtol=0, atol=0)
    return first
