"""`torch.optim` classes and the moving average on real ranks, against one plain process with `AveragedModel`."""

import functools
import pydoc

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.checkpoint import directory
from gacc.launcher.errors import InputError
from tests import ranks
from tests.launcher.checkpoint.runs import ALONE, go, go_each, log, rows

SHARED = {
    "task.held_out": 5,
    "train.steps": 6,
    "optimizer.lr": 0.01,
    "optimizer.weight_decay": 0.1,
    "optimizer.no_decay": ["down"],
    "optimizer.lr_multipliers": {"blocks.1": 0.3},
    "schedule": "constant",
    "schedule.warmup_steps": 2,
    "clip.max_norm": 0.5,
    "ema.decay": 0.7,
}
RULES = {
    "RMSprop": {"optimizer.momentum": 0.5, "optimizer.centered": True},
    "Adafactor": {},
    "NAdam": {"optimizer.betas": [0.8, 0.95]},
}


class Counting(torch.optim.Optimizer):
    """Keeps a count in its group and lists in its state, and gives its parameters new memory, as many in use do."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                past = self.state[p]["past"] = [*self.state[p].get("past", [])[-1:], p.grad.clone()]
                p.data = p.data * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * group["count"] * sum(past)


class Wrapped(torch.optim.RMSprop):
    def __init__(self, params, **arguments):
        super().__init__(params, alpha=0.5, **arguments)


def keys_of(rule):
    module = "torch.optim" if rule in RULES else __name__
    return SHARED | {"optimizer._target_": f"{module}.{rule}"} | RULES.get(rule, {})


def plainly(keys):
    """The losses, the weights, their moving average, and its loss on the held-out samples."""
    config = ranks.configure(keys)
    task, arguments = make_task(config), dict(config.optimizer.model_extra)
    model, samples, size = make_model(task, config.seed, config.lora), task.dataset("train"), config.batch.size
    named, decay = {n: p for n, p in model.named_parameters() if p.requires_grad}, arguments.pop("weight_decay")
    groups = [
        {
            "params": [p],
            "lr": 0.003 if "blocks.1" in n else 0.01,
            "weight_decay": decay * (p.dim() > 1 and "down" not in n),
        }
        for n, p in named.items()
    ]
    optimizer = pydoc.locate(config.optimizer.target)(groups, lr=0.01, weight_decay=decay, **arguments)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, 1))
    average, losses = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(config.ema.decay)), []
    for start in range(0, 100, size):
        batch = task.collate([samples[i % len(samples)] for i in range(start, start + size)], [0] * size)
        model.zero_grad()
        (loss := task.loss(model, batch) / task.count(batch)).backward()
        if len(losses) < config.train.steps and torch.nn.utils.clip_grad_norm_(named.values(), 0.5).isfinite():
            optimizer.step()
            schedule.step()
            average.update_parameters(model)
            losses.append(loss.item())
    held_out = task.collate(list(task.dataset("eval") or [0]), [0])
    averaged = {name: p.detach() for name, p in average.module.named_parameters() if name in named}
    ema_loss = task.loss(average.module, held_out).item() / task.count(held_out)
    return losses, {name: p.detach() for name, p in named.items()}, averaged, ema_loss


@functools.cache
def reference(rule):
    return plainly(keys_of(rule))


def gap(folder, expected):
    """The largest difference of a loss, a weight or an averaged weight from the plain process's."""
    losses, weights, averaged, ema_loss = expected
    reader, logged = directory.open_path(folder, "", ALONE), rows(folder)
    ours = [row["loss"] for row in logged if row["kind"] == "train" and not row["skipped"]]
    gaps = [abs(a - b) for a, b in zip(ours, losses, strict=True)]
    gaps += [abs(logged[-1]["eval_ema_loss"] - ema_loss)] if logged[-1]["kind"] == "eval" else []
    gaps += [(reader.whole(name) - value).abs().max().item() for name, value in weights.items()]
    reader.use_average()
    gaps += [(reader.whole(name) - value).abs().max().item() for name, value in averaged.items()]
    return torch.tensor(gaps).max().item()


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_every_stage_matches_one_plain_process(tmp_path, size):
    cases = [(rule, stage) for rule in RULES for stage in range(4)]
    more = {"accumulation.micro_batch": 2, "eval.every": 2}
    go_each(size, [(tmp_path / f"{r}{s}", keys_of(r) | more | {"sharding.stage": s}) for r, s in cases])
    for rule, stage in cases:
        assert gap(tmp_path / f"{rule}{stage}", reference(rule)) < 1e-4, (rule, stage)


def test_a_resume_on_other_layouts_matches_it_too(tmp_path):
    rules = [*RULES, "Counting"]
    layouts = [(3, {"sharding.stage": 3}), (2, {"pipeline.stages": 2}), (1, {"sharding.stage": 0})]
    for steps, (size, layout) in zip((2, 4, 6), layouts, strict=True):
        go_each(size, [(tmp_path / rule, keys_of(rule) | layout | {"train.steps": steps}) for rule in rules])
    for rule in rules:
        assert gap(tmp_path / rule, reference(rule)) < 1e-4, rule


def test_scalers_lora_replicas_and_a_subclass(tmp_path):
    poisoned = {k: v for k, v in keys_of("NAdam").items() if k != "task.held_out"}
    cases = {
        "skips": poisoned | {"task._target_": "tests.toys.Poisoned", "task.bad": [15], "scaler": "dynamic"},
        "lora": keys_of("Adafactor") | {"lora.rank": 2, "sharding.stage": 3, "scaler": "static"},
        "replicas": keys_of("Wrapped") | {"sharding.group_size": 1},
    }
    go_each(2, [(tmp_path / name, keys) for name, keys in cases.items()])
    assert [row["skipped"] for row in rows(tmp_path / "skips")].count(True) == 1
    for name, keys in cases.items():
        assert gap(tmp_path / name, plainly(keys)) < 1e-4, name


def test_in_low_precision_the_average_changes_no_training_and_the_model_gets_the_new_weights():
    keys = keys_of("RMSprop") | {"precision": "bf16", "sharding.stage": 3, "eval.every": 1}
    averaged, plain = ranks.train_each(2, [keys, keys | {"ema.decay": None}])
    assert averaged.column("loss") == plain.column("loss")
    assert averaged.column("eval_loss", "eval") == plain.column("eval_loss", "eval")
    first, *later = (row["eval_ema_loss"] == row["eval_loss"] for row in averaged.rows if row["kind"] == "eval")
    assert first and not any(later)
    torch.testing.assert_close(plain.working["zeros"], plain.weights["zeros"].bfloat16(), rtol=0, atol=0)


def kept(job):
    return job.state.optimizer.instances


def state_sizes(config, world):
    result = ranks._train(config, world, kept)
    return {name: len(each.param_groups[0]["params"][0]) for name, each in result.seen.items()}


def test_each_tensor_has_its_state_on_one_rank_and_no_copy_of_its_weights():
    held = ranks.on_ranks(3, state_sizes, keys_of("NAdam") | {"sharding.stage": 0})
    used = [name for name in reference("NAdam")[1] if "never" not in name and "idle" not in name]
    assert sorted(name for own in held for name in own) == sorted(used)
    assert all(held) and not any(size for own in held for size in own.values())


def test_what_a_resume_may_change(tmp_path):
    first, more = keys_of("RMSprop") | {"train.steps": 2, "optimizer.centered": False}, {"train.steps": 4}
    changes = {
        "same": {},
        "alpha": {"optimizer.alpha": 0.5},
        "centered": {"optimizer.centered": True},
        "unaveraged": {"ema.decay": None},
    }
    runs = [(tmp_path / name, keys) for name, change in changes.items() for keys in (first, first | more | change)]
    outcomes = go_each(1, [*runs, (tmp_path / "same", keys_of("NAdam"))])
    assert outcomes[1].loss != outcomes[3].loss
    assert "keeps grad_avg" in str(outcomes[5])
    assert "go without the moving average" in log(tmp_path / "unaveraged")
    assert "['RMSprop'], and this optimizer keeps ['NAdam']" in str(outcomes[-1])

    again = go(1, tmp_path / "unaveraged", first | {"train.steps": 5})
    assert again.scores["eval_ema_loss"] == again.scores["eval_loss"]


class Noisy(torch.optim.SGD):
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.grad += torch.randn_like(p)
        super().step()


def test_a_class_that_adds_noise_draws_the_same_on_any_owner():
    keys = {"optimizer._target_": f"{__name__}.Noisy", "optimizer.lr": 0.1}
    torch.testing.assert_close(ranks.train(3, keys).weights, ranks.train(1, keys).weights)


class GloballyClipped(torch.optim.SGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


class Rateless(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)


def test_a_class_that_cannot_work_is_named_before_any_update(tmp_path):
    cases = [
        ({"optimizer._target_": "torch.optim.LBFGS"}, "needs a closure"),
        ({"optimizer._target_": "torch.optim.RMSprop", "optimizer.alhpa": 0.9}, "Did you mean optimizer.alpha?"),
        ({"optimizer._target_": "torch.optim.RMSprop", "optimizer.alpha": -1}, "Invalid alpha value"),
        ({"optimizer._target_": "torch.optim.SparseAdam"}, "does not support dense gradients"),
        ({"optimizer._target_": "torch.optim.Muon"}, "fails on a tensor like"),
        ({"optimizer._target_": f"{__name__}.GloballyClipped"}, "depend on the others"),
        ({"optimizer._target_": f"{__name__}.Rateless"}, "takes no argument lr"),
        ({"schedule._target_": "torch.optim.lr_scheduler.StepLR"}, "is a torch.optim class"),
    ]
    for error, (_, message) in zip(go_each(1, [(tmp_path, keys) for keys, _ in cases]), cases, strict=True):
        assert isinstance(error, InputError) and message in str(error)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
def test_every_other_class_of_torch(tmp_path):
    names = ["Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "RAdam", "SGD"]
    keys = {name: SHARED | {"optimizer._target_": f"torch.optim.{name}"} for name in names}
    go_each(2, [(tmp_path / name, keys[name] | {"train.steps": 3}) for name in names])
    go_each(3, [(tmp_path / name, keys[name] | {"sharding.stage": 2}) for name in names])
    for name in names:
        assert gap(tmp_path / name, plainly(keys[name])) < 1e-4, name
