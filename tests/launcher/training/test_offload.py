"""`offload.optimizer` on real ranks, against one plain process and against the same run without it."""

import functools
import itertools
import json
from collections import deque
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gacc.launcher.assembly import offload
from gacc.launcher.assembly.job import build_job
from gacc.launcher.checkpoint.save import Saver
from gacc.launcher.cluster import machine
from gacc.launcher.config.load import to_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.errors import InputError
from gacc.ops import link, reference, streamed, whole
from gacc.ops.optimizers import Lamb, Muon
from tests import ranks, trouble
from tests import reference as plain
from tests.cli import gacc_forked
from tests.launcher.checkpoint.runs import go_each, rows, saved
from tests.launcher.training import changing, test_changed_weights, test_muon, test_torch_optimizer

slow = pytest.mark.slow

ON = {"offload.optimizer": True}
RUN = {"accumulation.steps": 2, "clip.max_norm": 0.5, "optimizer.lr": 0.01, "optimizer.weight_decay": 0.1}
RUN |= {"optimizer.lr_multipliers": {"blocks.1": 0.3}}
RULES = {
    "adamw": {"optimizer": "adamw", "optimizer.eps": 1e-4},
    "lamb": {"optimizer": "lamb", "optimizer.eps": 1e-4},
    "sgd": {"optimizer": "sgd", "optimizer.momentum": 0.9},
}
SCALERS = {
    "none": {},
    "static": {"scaler": "static", "scaler.scale": 64.0},
    "dynamic": {"scaler": "dynamic", "task._target_": "tests.toys.Poisoned", "task.bad": [9], "task.backward": True},
}


class LateLane:
    """A stream that makes each copy as late as it may: when the host waits for it, or for a later one."""

    def __init__(self, device):
        self.queue = deque()

    def copy(self, pairs):
        batch = list(pairs)
        self.queue.append(batch)
        return SimpleNamespace(synchronize=functools.partial(self.run_to, batch))

    def run_to(self, batch):
        while any(each is batch for each in self.queue):
            for destination, source in self.queue.popleft():
                destination.copy_(source)


def in_many_chunks(world, late=True):
    """Cuts the toys' tensors into several chunks and rounds. On a CPU, the copies then also come late."""
    streamed.CHUNK = 128
    whole.ROUND = 1
    if late and world.device.type == "cpu":
        link.Lane = LateLane


def _train_each(config, world, configs, late):
    in_many_chunks(world, late)
    return ranks._train_each(config, world, configs)


def train_each(size, runs, late=True):
    results = ranks.on_ranks(size, _train_each, runs[0], [ranks.configure(keys) for keys in runs], late)[0]
    assert [result.error for result in results] == [None] * len(runs)
    return results


@functools.cache
def plain_run(rule, scaler):
    return plain.reference(RUN | RULES[rule] | SCALERS[scaler])


def assert_plain(size, cases, late=True):
    """Each case is a rule, a scaler and more keys."""
    runs = [RUN | ON | RULES[rule] | SCALERS[scaler] | more for rule, scaler, more in cases]
    for (rule, scaler, _), result in zip(cases, train_each(size, runs, late), strict=True):
        assert result.column("skipped").count(True) == (scaler == "dynamic")
        plain.assert_same_run(result, plain_run(rule, scaler), 1e-5)


def test_each_rule_matches_a_plain_loop():
    cases = [("adamw", "dynamic", 3), ("lamb", "static", 1), ("sgd", "none", 2)]
    assert_plain(2, [(rule, scaler, {"sharding.stage": stage}) for rule, scaler, stage in cases])


@slow
@pytest.mark.parametrize(("size", "late"), [(1, True), (3, False)])
def test_so_does_every_stage_under_every_scaler(size, late):
    stages = range(4) if size > 1 else [1]
    scalers = itertools.cycle(SCALERS)  # Each meets every rule and every stage.
    cases = [(rule, next(scalers), {"sharding.stage": stage}) for rule in RULES for stage in stages]
    assert_plain(size, cases, late)


@slow
def test_so_does_a_run_that_also_recomputes_or_offloads_activations():
    selective = {"activation_checkpointing": "selective"}
    parked = {"offload.activations": True}
    cases = [
        ("adamw", "dynamic", parked | {"sharding.stage": 3}),
        ("lamb", "static", parked | {"pipeline.stages": 2}),
        ("adamw", "static", selective | {"sharding.stage": 2}),
        ("sgd", "dynamic", selective | {"sharding.stage": 3}),
        ("lamb", "dynamic", selective | parked | {"sharding.stage": 1}),
        ("sgd", "static", selective | parked | {"sharding.stage": 3}),
    ]
    assert_plain(2, cases)


@slow
def test_so_do_pipelines_replicas_and_the_kernels_norm():
    layouts = [
        {"pipeline.stages": 2, "sharding.stage": 3},
        {"pipeline.stages": 2, "sharding.stage": 0},
        {"sharding.group_size": 2},
    ]
    cases = [(rule, "static", layout) for rule in ("adamw", "lamb") for layout in layouts]
    assert_plain(4, [*cases, ("lamb", "static", {"ops.backend": "triton"})])


@slow
def test_so_does_the_compiled_back_end():
    """Its tiles are rows of a long piece, and its LAMB reads the gradient in both passes."""
    keys = test_muon.LLAMA | RUN | {"task.model": {"layers": 1, "hidden": 64, "heads": 2, "ffn": 200}}
    keys |= {"optimizer": "lamb", "optimizer.eps": 1e-4, "train.steps": 3}
    assert reference.SMALLEST_COMPILED < 64 * 200
    offloaded, resident = ranks.train_each(1, [keys | ON | {"ops.backend": "inductor"}, keys])
    assert "inductor" in offloaded.summary["optimizer"]
    plain.assert_same_run(offloaded, resident, 1e-5)


@slow
def test_muon_matches_torch():
    cases = [(job, {"sharding.stage": stage}) for stage, job in enumerate(["other settings", "lora"] * 2)]
    cases += [("llama", {"pipeline.stages": 2, "scaler": "static"}), ("awkward", {"scaler": "dynamic"})]
    cases += [("llama", {"sharding.stage": 3, "activation_checkpointing": "selective", "offload.activations": True})]
    runs = [test_muon.MUON | test_muon.JOBS[job] | ON | {"accumulation.steps": 2} | keys for job, keys in cases]
    for case, result in zip(cases, train_each(2, runs), strict=True):
        test_muon.assert_matches(result, test_muon.reference(case[0]), case)


@slow
def test_torch_classes_and_the_average_match_a_plain_loop_while_resumes_flip_the_setting(tmp_path):
    rules = [*test_torch_optimizer.RULES, "Counting"]
    layouts = [(3, ON | {"sharding.stage": 3}), (1, {}), (2, ON | {"pipeline.stages": 2})]
    for steps, (size, layout) in zip((2, 3, 6), layouts, strict=True):
        more = layout | {"train.steps": steps, "accumulation.steps": 2, "eval.every": 1, "checkpoint.staging_mb": 0.001}
        go_each(size, [(tmp_path / rule, test_torch_optimizer.keys_of(rule) | more) for rule in rules], in_many_chunks)
    for rule in rules:
        assert test_torch_optimizer.gap(tmp_path / rule, test_torch_optimizer.reference(rule)) < 1e-5, rule


@slow
@pytest.mark.parametrize("is_offloaded_first", [True, False])
def test_a_killed_run_goes_on_with_the_setting_flipped_on_another_layout(tmp_path, is_offloaded_first):
    line = ["train", *trouble.recipe(tmp_path), "checkpoint.every=1", "ema.decay=0.5", "optimizer.lr=0.02"]
    line += ["task.does=SIGKILL", "launch.refit=false"]
    first = ["run.dir=run", "launch.nproc=2", "sharding.stage=3", f"offload.optimizer={is_offloaded_first}"]
    second = ["run.dir=run", "launch.nproc=1", "sharding.stage=0", f"offload.optimizer={not is_offloaded_first}"]
    assert "SIGKILL" in gacc_forked(*line, *first, cwd=tmp_path).err
    assert "resumed" in gacc_forked(*line, *second, cwd=tmp_path).out
    assert gacc_forked(*line, "run.dir=whole", "launch.nproc=1", cwd=tmp_path).status == 0

    broken, unbroken = (rows(tmp_path / name) for name in ("run", "whole"))
    for name in ("loss", "grad_norm", "eval_ema_loss"):
        expected = [row[name] for row in unbroken if name in row]
        assert expected and [row[name] for row in broken if name in row] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(saved(tmp_path / "run"), saved(tmp_path / "whole"), rtol=1e-5, atol=1e-5)

    scores = json.loads(gacc_forked("eval", "run.dir=run", "offload.optimizer=true", "--json", cwd=tmp_path).out)
    assert scores["eval_ema_loss"] == pytest.approx(unbroken[-1]["eval_ema_loss"], rel=1e-5)


class Normalised:
    """Changes the gradient in place, reads it again after a sum over the ranks, and reads the working weights."""

    moments = ("mean",)

    def step(self, shard, update):
        total = torch.zeros(1, dtype=torch.float64, device=shard.device)
        for piece in shard.pieces:
            total += piece.grad.mul_(update.grad_scale).double().square().sum()
        shard.sum_across(total)
        for piece in shard.pieces:
            if piece.name in update.used:
                mean = piece.moments["mean"].lerp_(piece.grad / total.sqrt().float(), 0.5)
                working = piece.master if piece.weight is None else piece.weight
                piece.master.sub_(mean + 0.1 * working, alpha=update.lr)


class Clamping:
    def step(self, shard, update):
        for piece in shard.pieces:
            piece.grad.clamp_(-0.01, 0.01)
        super().step(shard, update)


@dataclass
class ClampedLamb(Clamping, Lamb):
    pass


@dataclass
class ClampedMuon(Clamping, Muon):
    pass


@dataclass
class JustLamb(Lamb):
    pass


def own(kind):
    return {"optimizer._target_": f"{__name__}.{kind.__name__}"}


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_run_is_the_one_without_it(precision):
    cases = [
        {"optimizer": "adamw", "sharding.stage": 3, "ema.decay": 0.5, "eval.every": 2, "task.held_out": 3},
        {"optimizer": "adamw", "sharding.stage": 1, "accumulation.dtype": "bf16", "clip.after_reduce": False},
        {"optimizer": "lamb", "sharding.stage": 2, "optimizer.master_param_norm": False},
        {"optimizer": "sgd", "sharding.stage": 3, "lora.rank": 2, "sharding.keep_gathered": "update"},
        {"optimizer": "muon", "sharding.stage": 3},
        {"optimizer._target_": "torch.optim.NAdam", "sharding.stage": 0},
        own(Normalised) | {"sharding.stage": 3},
        own(ClampedLamb),
        own(ClampedMuon),
    ]
    shared = {"precision": precision, "accumulation.steps": 2, "optimizer.lr": 0.01, "train.steps": 3}
    if precision == "fp16":
        shared |= {"scaler": "dynamic", "scaler.scale": 2.0**17}
    results = train_each(2, [shared | keys | setting for keys in cases for setting in (ON, {})])
    # A GPU's kernels round otherwise than the host's, which can move a 16-bit weight to its next value.
    tolerance = 1e-5 if ranks.DEVICE == "cpu" else 2e-2
    for offloaded, resident in zip(results[::2], results[1::2], strict=True):
        plain.assert_same_run(offloaded, resident, tolerance)
        for name, weight in offloaded.working.items():
            assert torch.equal(weight, offloaded.weights[name].to(weight.dtype)), name
        torch.testing.assert_close(offloaded.moments, resident.moments, rtol=tolerance, atol=tolerance)
        for name in ("eval_loss", "eval_ema_loss"):
            assert offloaded.column(name, "eval") == pytest.approx(resident.column(name, "eval"), rel=tolerance)


@slow
@pytest.mark.parametrize(("stage", "precision"), [(1, "fp32"), (3, "bf16")])
def test_changed_weights_reach_the_masters(tmp_path, stage, precision):
    ways = [changing.in_place, changing.assigned, changing.exchanged, changing.swapped_for_an_update]
    runs = {way.__name__: changing.KEYS | test_changed_weights.changer(way) for way in ways}
    runs["in the loss"] = changing.KEYS | {"task.way": "through_data"}
    layout = ON | {"sharding.stage": stage, "precision": precision}
    test_changed_weights.assert_plain_through_a_resume(tmp_path, 2, layout, runs)


class OwnMasters:
    """A sharding whose engine knows nothing of offloading."""

    def build(self, setup):
        return FlatEngine(replace(setup, config=setup.config.override({"offload.optimizer": False})), 0)


def built(_, world, runs, memory):
    """For each run, its summary or its refusal. Only the last rank's machine has that much `memory`."""
    found = []
    if world.rank == world.size - 1:
        machine.usable_memory = lambda: memory
    for keys in runs:
        try:
            found.append(build_job(ranks.configure(keys), world).summary)
        except InputError as error:
            found.append(str(error))
    return found


def test_the_summary_says_what_is_offloaded_and_an_engine_that_cannot_is_refused():
    runs = [ON | own(JustLamb) | {"ema.decay": 0.9}, ON | own(ClampedLamb), {}]
    runs += [ON | {"sharding._target_": f"{__name__}.OwnMasters"}]
    ((inherited, overridden, resident, refusal),) = ranks.on_ranks(1, built, {}, runs, 1 << 40)
    assert inherited["offloaded"].startswith("master weights, optimizer state and the average; a rank takes ")
    assert overridden["offloaded"].startswith("master weights, optimizer state and a copy of the gradient;")
    assert "offloaded" not in resident
    assert "OwnMasters does not keep its master weights in host memory" in refusal


@slow
def test_every_rank_refuses_when_a_node_lacks_the_memory_for_all_its_ranks():
    """Each rank's half of the state is 48 GB, which would fit alone."""
    keys = ON | {"task._target_": "gacc.recipes.llama.causal_lm", "task.data": test_muon.LLAMA["task.data"]}
    keys |= {"task.model": {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 16896}}
    (first,), (second,) = ranks.on_ranks(2, built_on_a_large_machine, {}, [keys], 64 * 10**9)
    assert first == second
    assert "offload.optimizer=true needs 96." in first
    assert "for the 2 rank(s)" in first and "may use 64.0 GB" in first


def built_on_a_large_machine(config, world, runs, memory):
    with mock.patch("psutil.virtual_memory", lambda: mock.Mock(total=1 << 40)):
        return built(config, world, runs, memory)


@pytest.mark.parametrize(("parks", "expected"), [(False, 16), (True, 6)])
def test_a_save_copies_into_half_of_what_offloading_leaves(tmp_path, parks, expected):
    config = ranks.configure(ON | {"offload.activations": parks})
    state = mock.Mock(offloaded_bytes=96, config=to_dict(config), mesh=mock.Mock(world=World(torch.device("cuda"))))
    with (
        mock.patch.object(machine, "usable_memory", lambda: 128),
        mock.patch("psutil.Process.memory_info", lambda _: mock.Mock(rss=116)),
    ):
        assert Saver(state, tmp_path, config.checkpoint, config.eval)._limit == expected


@pytest.mark.parametrize(("device", "threads", "expected"), [("cuda", 1, [8]), ("cuda", 3, []), ("cpu", 1, [])])
def test_a_gpu_rank_with_one_thread_takes_its_share_of_the_cores(device, threads, expected):
    taken = []
    with (
        mock.patch.object(torch, "get_num_threads", lambda: threads),
        mock.patch.object(torch, "set_num_threads", taken.append),
        mock.patch.object(machine, "usable_cores", lambda: 64),
    ):
        offload.take_threads(mock.Mock(device=torch.device(device), local_size=8))
    assert taken == expected
