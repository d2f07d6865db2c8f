"""One plain PyTorch process on the whole batch, with the optimizers' formulas in float64."""

import pydoc
from fnmatch import fnmatchcase

import pytest
import torch

from tests.ranks import Result, configure


class Formulas:
    def __init__(self, config, parameters):
        self.kind = config.optimizer.target.rpartition(".")[2]
        self.options = config.optimizer
        self.p = {name: p.detach().double().clone() for name, p in parameters.items()}
        self.m = {name: torch.zeros_like(p) for name, p in self.p.items()}
        self.v = {name: torch.zeros_like(p) for name, p in self.p.items()}
        self.t = 0

    def step(self, gradients, lr, working=torch.float64):
        self.t += 1
        options = self.options
        for name, g in gradients.items():
            p, m, v = self.p[name], self.m[name], self.v[name]
            exempt = p.dim() < 2 or any(fnmatchcase(name, f"*{pattern}*") for pattern in options.no_decay)
            decay = 0 if exempt else options.weight_decay
            rate = lr * next((x for key, x in options.lr_multipliers.items() if fnmatchcase(name, f"*{key}*")), 1)
            if self.kind == "Sgd":
                p -= rate * m.copy_(options.momentum * m + g + decay * p)
                continue
            b1, b2 = options.betas
            m.copy_(b1 * m + (1 - b1) * g)
            v.copy_(b2 * v + (1 - b2) * g * g)
            u = (m / (1 - b1**self.t)) / ((v / (1 - b2**self.t)).sqrt() + options.eps) + decay * p
            if self.kind == "Lamb" and (options.always_adapt or decay):
                size = (p if options.master_param_norm else p.to(working).double()).norm()
                rate *= size / u.norm() if size > 0 and u.norm() > 0 else 1
            p -= rate * u


def clipped(gradients, max_norm):
    norm = torch.cat([g.flatten() for g in gradients.values()]).norm().item()
    factor = 1 if max_norm is None else min(1, max_norm / (norm + 1e-6))
    return norm, {name: g * factor for name, g in gradients.items()}


def make(config):
    task = pydoc.locate(config.task.target)(**config.task.model_extra)
    torch.manual_seed(config.seed)
    return task, task.model()


def reference(keys):
    """Takes samples by index, at a constant rate, and skips an update that is empty or not finite."""
    config = configure(keys)
    task, model = make(config)
    samples, size = task.dataset("train"), config.batch.size
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer, result = Formulas(config, parameters), Result()
    while optimizer.t < config.train.steps:
        start = len(result.rows) * size
        batch = task.collate([samples[i % len(samples)] for i in range(start, start + size)], [0] * size)
        model.zero_grad()
        loss = task.loss(model, batch) / task.count(batch)
        loss.backward()
        gradients = {name: p.grad.to_dense().double() for name, p in parameters.items() if p.grad is not None}
        norm, gradients = clipped(gradients, config.clip.max_norm)
        skipped = not (loss + norm).isfinite()
        result.write({"kind": "train", "loss": loss.item(), "grad_norm": norm, "skipped": skipped})
        if not skipped:
            optimizer.step(gradients, config.optimizer.lr)
            for name, p in parameters.items():
                p.data.copy_(optimizer.p[name])
    result.weights = model.state_dict()
    return result


def assert_same_run(actual, expected, tolerance=2e-5):
    assert actual.column("skipped") == expected.column("skipped")
    for name in ("loss", "grad_norm"):
        got, wanted = (
            [r[name] for r in x.rows if r["kind"] == "train" and not r["skipped"]] for x in (actual, expected)
        )
        assert got == pytest.approx(wanted, rel=tolerance), name
    torch.testing.assert_close(actual.weights, dict(expected.weights), rtol=tolerance, atol=tolerance)
