"""`encode` and `batch_loss`, against one process with the whole batch in one forward."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.launcher.assembly.dropout import make_sites
from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.assembly.job import build_job
from gacc.launcher.data import order
from gacc.launcher.errors import InputError
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.memory_tracker import MemoryTracker
from gacc.launcher.plan.predict import predict
from gacc.launcher.training.step import Step
from tests.launcher.checkpoint.runs import assert_identical, go, go_each
from tests.launcher.checkpoint.test_resume import assert_close_runs, stop_in_attempt
from tests.ranks import Result, _train_each, configure, on_ranks, train_each
from tests.reference import assert_same_run, make
from tests.toys import VOCABULARY, WIDTH, Block

SGD = {"optimizer": "sgd", "optimizer.lr": 0.1, "clip.max_norm": None, "batch.size": 11, "data.shuffle": True}
TWO = {"accumulation.steps": 2}


def task(name="Pairs", **keys):
    return SGD | {"task._target_": f"{__name__}.{name}"} | {f"task.{key}": value for key, value in keys.items()}


class Encoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(Block(13, dropout) for _ in range(3))
        self.log_scale = nn.Parameter(torch.tensor(1.5))


class Stage(nn.Module):
    def __init__(self, model, blocks, first, last):
        super().__init__()
        self.embed, self.blocks = model.embed if first else None, nn.ModuleList(blocks)
        self.log_scale = model.log_scale if last else None

    def forward(self, hidden, batch):
        sides = self.embed(batch["ids"]).unbind(1) if hidden is None else hidden.unbind(1)
        for block in self.blocks:
            sides = [block(side) for side in sides]
        if self.log_scale is None:
            return torch.stack(sides, 1)
        query, passage = (F.normalize(side.mean(1), dim=-1) for side in sides)
        scale = self.log_scale.exp().expand(len(query))
        return {"query": query, "passage": passage, "scale": scale, "id": batch["id"], "odd": batch["id"] % 2 == 1}

    def metrics(self, hidden, batch):
        return {"odd": self(hidden, batch)["odd"].sum()}


class Pairs:
    """In-batch negatives with a learnt temperature. The weights of the terms tell the rows' order."""

    def __init__(self, dropout=0.3, held_out=0, length=5):
        self.dropout, self.held_out, self.tokens = dropout, held_out, length

    def model(self):
        return Encoder(self.dropout)

    def dataset(self, split):
        return range(200) if split == "train" else range(300, 300 + self.held_out)

    def collate(self, samples, seeds):
        draws = (torch.Generator().manual_seed(sample) for sample in samples)
        ids = torch.stack([torch.randint(VOCABULARY, (2, self.tokens), generator=draw) for draw in draws])
        return {"ids": ids, "id": torch.tensor(samples)}

    def count(self, batch):
        return len(batch["ids"])

    def encode(self, model, batch):
        return Stage(model, model.blocks, True, True)(None, batch)

    def batch_loss(self, outputs):
        logits = outputs["scale"][0] * outputs["query"] @ outputs["passage"].t()
        places = torch.arange(len(logits), device=logits.device)
        weights = 1 + places / 10 + outputs["odd"] + outputs["id"] % 3
        return (F.cross_entropy(logits, places, reduction="none") * weights).sum()

    def metrics(self, model, batch):
        return Stage(model, model.blocks, True, True).metrics(None, batch)

    def stages(self, model, count):
        cuts = {2: [0, 1, 3], 3: [0, 1, 2, 3]}[count]
        return [Stage(model, model.blocks[cuts[i] : cuts[i + 1]], i == 0, i == count - 1) for i in range(count)]


class ByLength(Pairs):
    def length(self, sample):
        return 1 + sample % 7


def whole(keys):
    """Plain PyTorch on each whole batch. Only the samples' order and the masks are gacc's."""
    config, result = configure(keys), Result()
    task, model = make(config)
    sites = make_sites(task, model, list(model.blocks), torch.device("cpu"), fused_attention=False)
    optimizer, size = torch.optim.SGD(model.parameters(), config.optimizer.lr), config.batch.size
    for step in range(config.train.steps):
        samples, seeds = order.draw(config.seed, 200, True, step * size, size)
        optimizer.zero_grad()
        with sites.forward(seeds, None):
            outputs = task.encode(model, task.collate(samples, seeds))
        (loss := task.batch_loss(outputs) / size).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        result.write({"kind": "train", "loss": loss.item(), "grad_norm": norm.item(), "skipped": False})
        optimizer.step()
    held_out, result.weights = list(task.dataset("eval")), model.eval().state_dict()
    groups = [task.collate(held_out[start : start + size], []) for start in range(0, len(held_out), size)]
    result.seen = sum(task.batch_loss(task.encode(model, group)).item() for group in groups) / max(len(held_out), 1)
    return result


def test_in_batch_negatives_equal_one_process_on_any_layout():
    keys = task(held_out=13)
    expected = whole(keys)
    layouts = [TWO | {"sharding.stage": stage} for stage in range(4)]
    layouts += [{}, TWO | {"pipeline.stages": 3}, {"accumulation.micro_batch": 1, "activation_checkpointing": True}]
    layouts += [TWO | {"sharding.stage": 3, "activation_checkpointing": True}]
    layouts += [TWO | {"scaler": "dynamic"}, TWO | {"scaler": "static", "scaler.scale": 128}, TWO | task("ByLength")]
    runs = train_each(3, [keys | layout for layout in layouts])
    runs += train_each(4, [keys | TWO | {"pipeline.stages": 2, "sharding.stage": stage} for stage in (1, 3)])
    for run in runs:
        assert_same_run(run, expected, 1e-5)
        assert run.column("eval_loss", "eval") == pytest.approx([expected.seen], rel=1e-5)
        assert run.column("odd", "eval") == pytest.approx([6 / 13])
    assert abs(expected.weights["log_scale"] - 1.5) > 0.05
    assert runs[0].warnings == runs[3].warnings == []
    assert "3 blocks" in runs[3].summary["sharding"]
    assert "over all 11 samples" in runs[0].summary["batch_loss"]


class Columns(Pairs):
    """Weights that can take no gradient, complex rows, and a column with a graph in only some micro-batches."""

    def encode(self, model, batch):
        outputs, rare = super().encode(model, batch), batch["id"] % 5 == 0
        shift = outputs["query"].sum(1) * rare if rare.any() else rare * 0.0
        turned = torch.complex(outputs["query"], outputs["passage"])
        return outputs | {"weight": batch["id"] / 100, "turned": turned, "shift": shift}

    def batch_loss(self, outputs):
        outputs["weight"] /= outputs["weight"].max()
        logits = (outputs["turned"] @ outputs["turned"].t()).imag.mean(1) + outputs["shift"]
        return F.binary_cross_entropy_with_logits(logits, outputs["odd"].float(), outputs["weight"], reduction="sum")


def test_only_columns_with_a_graph_are_differentiated():
    keys = task("Columns") | {"accumulation.micro_batch": 2}
    assert_same_run(train_each(2, [keys])[0], whole(keys), 1e-5)


def test_ranks_and_micro_batches_with_no_samples_join_in():
    keys = task() | {"batch.size": 2}
    for run in train_each(3, [keys | TWO | {"sharding.stage": stage} for stage in range(4)]):
        assert_same_run(run, whole(keys), 1e-5)


def test_a_stopped_run_resumes_bit_for_bit_and_on_another_layout(tmp_path):
    keys = task() | TWO | {"deterministic": True}
    runs = [(tmp_path / "halves", keys)] * 2 + [
        (tmp_path / "whole", keys),
        (tmp_path / "moved", keys | {"train.steps": 2}),
    ]
    assert go_each(2, runs, functools.partial(stop_in_attempt, 2))[0].step == 2
    go(1, tmp_path / "moved", keys | {"accumulation.steps": 4})
    assert_identical(tmp_path / "halves", tmp_path / "whole")
    assert_close_runs(tmp_path / "moved", tmp_path / "whole")


def test_fp16_skips_what_overflows_and_then_follows_fp32():
    keys = task() | TWO | {"optimizer.lr": 1e-4, "precision": "fp16", "scaler": "dynamic", "scaler.scale": 2**20}
    (low,) = train_each(2, [keys | {"train.steps": 1}])
    *skipped, last = low.column("skipped")
    assert (set(skipped), last) == ({True}, False)
    exact = whole(task() | {"optimizer.lr": 0.0, "train.steps": len(skipped) + 1})
    for name in "loss", "grad_norm":
        assert low.column(name)[-1] == pytest.approx(exact.column(name)[-1], rel=1e-2)


class Noisy(Pairs):
    """Draws numbers that nothing keys, keeps running statistics, and notes what each forward gave."""

    def model(self):
        model, self.forwards = super().model(), []
        model.norm = nn.BatchNorm1d(WIDTH)
        return model

    def encode(self, model, batch):
        outputs = super().encode(model, batch)
        outputs["query"] = model.norm(outputs["query"] + torch.randn_like(outputs["query"]))
        self.forwards.append((torch.is_grad_enabled(), outputs["query"].tolist()))
        return outputs


def _one_update(config, world, configs):
    seen = []
    for each in configs:
        job = build_job(each, world)
        micro_batches, step = next(job.state.train.stream()), Step(job)
        with MemoryTracker() as memory:
            step.run(micro_batches, 0)
        seen.append((memory.take_peak(), getattr(job.root.task, "forwards", None), job.root.model.state_dict()))
    return seen


def test_only_later_micro_batches_run_twice_and_then_alike():
    configs = [configure(task("Noisy") | {"accumulation.steps": steps}) for steps in (1, 3)]
    (_, single, _), (_, several, state) = on_ranks(1, _one_update, task(), configs)[0]
    assert [has_graph for has_graph, _ in single] == [True]
    assert [has_graph for has_graph, _ in several] == [False, False, True, True, True]
    assert [rows for _, rows in several[:2]] == [rows for _, rows in several[3:]]
    assert state["norm.num_batches_tracked"] == 3


def test_activation_memory_stays_flat_as_the_batch_grows_tenfold():
    keys = task(length=256) | {"accumulation.micro_batch": 4}
    configs = [configure(keys | more) for more in ({"batch.size": 8}, {"batch.size": 80})]
    configs.append(configure(keys | {"batch.size": 80, "accumulation.micro_batch": 80}))
    small, large, unsplit = (peak for peak, *_ in on_ranks(1, _one_update, keys, configs)[0])
    assert large < 1.1 * small
    assert unsplit > 15 * small


def test_the_plan_counts_the_activations_and_the_rows():
    config = configure(task(length=256) | {"batch.size": 400, "accumulation.micro_batch": 4, "device": "cpu"})
    plan = predict(config, assume(config), read_data=True)
    ((peak, *_),) = on_ranks(1, _one_update, task(), [config])[0]
    assert plan.stages[plan.zero_stage].memory.activations == pytest.approx(peak, rel=0.15)
    assert "encoded twice" in plan.lines["batch_loss"]


class Both(Pairs):
    def loss(self, model, batch):
        return self.batch_loss(self.encode(model, batch))


class NoEncode(Pairs):
    encode = None


class NoBatchLoss(Pairs):
    batch_loss = None


class Neither(NoEncode, NoBatchLoss):
    pass


class Helpers(Both):
    def batch_loss(self, model, batch):
        """With these arguments it is the task's own helper, as `encode` is beside `loss`."""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Both", "Both has both `loss` and `batch_loss`"),
        ("NoEncode", r"has batch_loss\(outputs\), and no encode\(model, batch\)"),
        ("NoBatchLoss", r"has encode\(model, batch\), and no batch_loss\(outputs\)"),
        ("Neither", "Neither has no loss"),
    ],
)
def test_a_task_needs_loss_or_the_whole_pair(name, words):
    with pytest.raises(InputError, match=words):
        make_task(configure(task(name)))


def test_helpers_of_those_names_are_no_pair():
    assert type(make_task(configure(task("Helpers")))) is Helpers


class Faulty(Pairs):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def encode(self, model, batch):
        outputs, self.parameter = super().encode(model, batch), model.log_scale
        return {
            "one row": outputs | {"scale": outputs["scale"][:1]},
            "a number": outputs | {"scale": outputs["scale"][0]},
            "a tensor": outputs["query"],
            "ragged": outputs | {"all": outputs["query"] @ outputs["query"].t()},
        }.get(self.fault, outputs)

    def batch_loss(self, outputs):
        loss = super().batch_loss(outputs)
        return {"a parameter": loss * self.parameter, "terms": loss.expand(2), "a mean": loss / len(outputs["id"])}[
            self.fault
        ]


def test_wrong_rows_are_refused_on_every_rank_before_the_first_update():
    faults = {
        "one row": "encode returned 1 rows for scale, and the batch has 2 samples",
        "a number": "encode returned one number for scale",
        "a tensor": "encode returned a Tensor. Return a dict",
        "ragged": "encode gives all rows of the shape (2,) in one batch and (1,) in another",
        "a parameter": "batch_loss uses the parameter log_scale",
        "terms": "batch_loss returned a tensor of shape (2,)",
    }
    configs = [configure(task("Faulty", fault=fault) | {"batch.size": 3}) for fault in faults]
    for *results, mean in on_ranks(2, _train_each, task(), [*configs, configure(task("Faulty", fault="a mean"))]):
        for result, words in zip(results, faults.values(), strict=True):
            assert words in result.error
            assert result.rows == []
        assert ["`batch_loss` looks like a mean" in warning for warning in mean.warnings] == [True]
