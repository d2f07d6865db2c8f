import math

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gacc.launcher.assembly.job import build_job
from gacc.launcher.errors import InputError
from gacc.launcher.pipeline.split import split
from gacc.launcher.strategies.pipeline import Schedules, idle_share
from gacc.launcher.training.step import Step
from gacc.recipes.gpt import GptTask
from tests.launcher.checkpoint.runs import go, go_each
from tests.launcher.checkpoint.test_resume import PLAIN, assert_close_runs
from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import configure, on_ranks, train, train_all, train_each
from tests.reference import assert_same_run, reference
from tests.toys import Awkward

SCHEDULES = ("1f1b", "gpipe")


@given(st.sampled_from(SCHEDULES), st.integers(2, 8), st.integers(1, 20))
def test_both_schedules_complete_and_idle_as_the_formula_says(schedule, stages, count):
    assert idle_share(Schedules(schedule), stages, count) == pytest.approx((stages - 1) / (count + stages - 1))


def test_an_order_that_would_hang_or_drop_a_pass_is_refused():
    class Crossed:
        def order(self, stage, stages, count):
            return Schedules("gpipe" if stage else "1f1b").order(stage, stages, count)

    class Short:
        def order(self, stage, stages, count):
            return Schedules().order(stage, stages, count)[:-1]

    for pipeline, message in ((Crossed(), "wait for each other"), (Short(), "backward once for each")):
        with pytest.raises(ValueError, match=message):
            idle_share(pipeline, 2, 4)


class Ragged(Awkward):
    """Micro-batches are cut to their longest labelled row, so shapes grow and shrink."""

    def collate(self, samples, seeds):
        batch = super().collate(samples, seeds)
        length = max(int((batch["labels"] >= 0).sum(1).max()), 1)
        return batch | {name: batch[name][:, :length] for name in ("ids", "labels")}


@pytest.mark.parametrize(("ranks", "stages"), [(2, 2), *(pytest.param(4, n, marks=pytest.mark.slow) for n in (2, 4))])
def test_a_pipeline_equals_the_reference(ranks, stages):
    base = {"task._target_": f"{__name__}.Ragged", "pipeline.stages": stages, "train.steps": 3}
    runs = [
        OPTIMIZERS["sgd"] | {"accumulation.steps": 3, "sharding.stage": 1},
        OPTIMIZERS["lamb"] | {"accumulation.steps": 1, "sharding.stage": 0, "scaler": "dynamic"},
        OPTIMIZERS["adamw"] | {"accumulation.steps": 5, "sharding.stage": 2, "activation_checkpointing": True},
        OPTIMIZERS["lamb"] | {"batch.size": 1, "sharding.stage": 2, "groups.broadcast": 4, "groups.reduce": 4},
        OPTIMIZERS["sgd"] | {"accumulation.steps": 2, "groups.compute_stream": True, "clip.max_norm": 0.1},
        OPTIMIZERS["lamb"] | {"accumulation.steps": 5, "sharding.stage": 3, "activation_checkpointing": True},
        OPTIMIZERS["sgd"] | {"accumulation.steps": 2, "sharding.stage": 3, "task._target_": "tests.toys.Deferred"},
    ]
    runs = [base | keys | {"pipeline.schedule": schedule} for keys in runs for schedule in SCHEDULES]
    for keys, result in zip(runs, train_each(ranks, runs), strict=True):
        assert_same_run(result, reference(keys))


def first_batches(config, world):
    """The size of the batch in which each direction to each neighbour is first used."""
    exchange, sizes = dist.batch_isend_irecv, {}

    def spy(operations):
        for operation in operations:
            sizes.setdefault((operation.op.__name__, operation.peer), len(operations))
        return exchange(operations)

    dist.batch_isend_irecv = spy
    job = build_job(config, world)
    Step(job).run(job.state.train[0, job.state.train.batch_size], 0)
    return list(sizes.values())


def test_each_direction_is_first_used_alone_as_nccl_needs():
    assert on_ranks(3, first_batches, {"pipeline.stages": 3, "accumulation.steps": 1}) == [[1] * 2, [1] * 4, [1] * 2]


def held(job):
    return list(job.root.model.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_rank_holds_only_its_stage_and_the_tied_copies_stay_bit_identical(precision):
    keys = OPTIMIZERS["lamb"] | {"pipeline.stages": 2, "accumulation.steps": 2, "precision": precision}
    first, _, last, _ = train_all(4, keys, held)
    assert {name.split(".")[1] for name in first.seen if name.startswith("blocks")} == {"0"}
    assert {name.split(".")[1] for name in last.seen if name.startswith("blocks")} == {"1", "2"}
    assert set(first.seen) & set(last.seen) == {"embed.weight", "head.weight"}
    assert first.working["embed.weight"].equal(last.working["head.weight"])
    assert first.summary["pipeline"].startswith("2 stages, idle 33%")
    assert first.summary["stage 1"] == "layers 1 to 2, 748 parameters"


class ZeroLogits(Awkward):
    def model(self):
        model = super().model()
        model.head = nn.Linear(7, 256).requires_grad_(False)
        model.head.weight.zero_(), model.head.bias.zero_()
        return model


def test_zero_logits_log_the_same_loss_at_any_depth():
    keys = {"task._target_": f"{__name__}.ZeroLogits", "accumulation.steps": 2, "scaler": "static", "train.steps": 1}
    for result in train_each(4, [keys | {"pipeline.stages": stages} for stages in (1, 2, 4)]):
        assert result.column("loss") == [pytest.approx(math.log(256))]


class Overflowing(Awkward):
    """Sample 9 makes one gradient of the first stage infinite."""

    def stages(self, model, count):
        def poison(stage, inputs, output):
            bias = model.blocks[0].up.bias
            return output + (bias - bias.detach()).sum().sqrt() if 9 in inputs[1]["samples"].tolist() else output

        stages = super().stages(model, count)
        stages[0].register_forward_hook(poison)
        return stages


def test_an_overflow_in_one_stage_makes_all_of_them_skip():
    keys = {"task._target_": f"{__name__}.Overflowing", "pipeline.stages": 2, "train.steps": 2, "scaler": "dynamic"}
    for result in train_all(2, keys):
        assert result.column("skipped") == [False, True, False]
        assert result.column("loss_scale") == [65536, 65536, 32768]
    error = train(2, keys | {"scaler": "none", "scaler.max_skips": 1}, fails=True).error
    assert "the gradient of blocks.0.up.bias, on rank 0" in error


def most_live(job):
    live, counts = [], []

    def note(stage, inputs, output):
        live.append(1)
        counts.append(len(live))
        output.register_hook(lambda _: live.clear() if len(live) == 1 else live.remove(1))

    job.root.stage.register_forward_hook(note)
    return counts


@pytest.mark.parametrize(("schedule", "most"), [("1f1b", 2), ("gpipe", 7)])
def test_the_schedule_sets_how_many_micro_batches_are_live(schedule, most):
    keys = {"pipeline.stages": 2, "pipeline.schedule": schedule, "accumulation.steps": 7, "train.steps": 1}
    assert max(train(2, keys, most_live).seen) == most


def test_a_checkpoint_moves_into_a_pipeline_and_out_again(tmp_path):
    keys = PLAIN | {"task.held_out": 5, "eval.every": 2}
    go(1, tmp_path / "moved", keys | {"train.steps": 2})
    go(4, tmp_path / "moved", keys | {"train.steps": 4, "pipeline.stages": 2, "sharding.stage": 2})
    go_each(1, [(tmp_path / "moved", keys), (tmp_path / "whole", keys)])
    assert_close_runs(tmp_path / "moved", tmp_path / "whole")


@pytest.mark.parametrize(
    ("task", "ranks", "stages"), [("bert.BertTask", 2, 2), ("bert.BertTask", 4, 4), ("gpt.GptTask", 4, 2)]
)
def test_the_shipped_models_split_themselves(tmp_path, task, ranks, stages):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"the {a} fox saw a {b} dog. " for a in "abcdefg" for b in "stuvwxyz") * 5)
    keys = {
        "task._target_": f"gacc.recipes.{task}",
        "task.data": {"path": str(text), "seq_len": 16, "tokenizer": "bytes"},
    }
    keys |= {"task.model": {"layers": 4, "hidden": 16, "heads": 2, "dropout": 0.0}, "bucket.size_mb": 0.01}
    keys |= OPTIMIZERS["sgd"] | {"accumulation.steps": 3, "train.steps": 2, "data.shuffle": True}
    runs = [keys | {"pipeline.stages": stages, "pipeline.schedule": schedule} for schedule in SCHEDULES]
    whole, *split = train_each(ranks, [keys, *runs])
    for result in split:
        assert_same_run(result, whole)
        assert result.rows[-1] | {"kind": 0} == pytest.approx(whole.rows[-1] | {"kind": 0}, rel=1e-5)


def test_what_cannot_be_split_is_refused_with_the_fix():
    unsplittable = {"task._target_": "tests.toys.Given", "task.weights": [0.0], "task.samples": [[1, 0.0, [0.0]]]}
    assert "Give it a `stages(model, count)`" in train(2, unsplittable | {"pipeline.stages": 2}, fails=True).error
    assert "2 ranks, or set pipeline.stages to one of 1, 3" in train(3, {"pipeline.stages": 2}, fails=True).error
    with pytest.raises(InputError, match="clip"):
        configure({"clip.after_reduce": False, "pipeline.stages": 2})


class Doubled(GptTask):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


class Renamed(Doubled):
    pass


class OptedIn(Doubled):
    stages = GptTask.stages


def test_a_loss_that_the_inherited_stages_would_not_run_is_refused():
    keys = {"task.model": {"layers": 2, "hidden": 8, "heads": 1}, "task.data": {"tokenizer": "bytes", "seq_len": 8}}
    keys |= {"pipeline.stages": 2, "train.steps": 1}
    error = train(2, keys | {"task._target_": f"{__name__}.Renamed"}, fails=True).error
    assert "would not run the `loss` of Renamed" in error and "a `stages(model, count)` of its own" in error
    assert "docs/objectives.md" in error
    task = OptedIn(keys["task.model"], keys["task.data"])
    assert len(split(task, task.model(), 2).stages) == 2
