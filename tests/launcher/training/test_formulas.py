"""The optimizers against their formulas in float64: over 100 updates on one rank, and 20 on more."""

import pytest
import torch
from torch import nn

from tests.ranks import configure, train, train_each
from tests.reference import Formulas, clipped, make

SHAPES = {"wide": (9, 31), "bias": (70,), "starts_at_zero": (5, 5), "no_slope": (4, 4), "all_zero": (3, 3), "one": ()}


class Drift:
    """Gradients do not depend on the weights and are exact in bf16, so only the optimizer can differ."""

    def model(self):
        start = {name: torch.randn(shape) * ("zero" not in name) for name, shape in SHAPES.items()}
        return nn.ParameterDict(start)

    def dataset(self, split):
        return range(1000) if split == "train" else None

    def slopes(self, sample):
        generator = torch.Generator().manual_seed(sample)
        return {
            name: torch.randint(-8, 9, shape, generator=generator) / 8 * (name not in ("no_slope", "all_zero"))
            for name, shape in SHAPES.items()
        }

    def collate(self, samples, seeds):
        slopes = list(map(self.slopes, samples))
        return {name: sum(each[name] for each in slopes) for name in SHAPES} | {"count": torch.tensor(len(samples))}

    def count(self, batch):
        return int(batch["count"])

    def loss(self, model, batch):
        return sum((model[name].float() * batch[name]).sum() for name in SHAPES)


SHARED = [
    {},
    {"optimizer.betas": [0.5, 0.9], "optimizer.eps": 1e-2, "optimizer.weight_decay": 0.3, "clip.max_norm": None},
    {"optimizer.no_decay": ["wi*e"], "optimizer.lr_multipliers": {"bias": 0.0, "starts": 3.0, "*": 0.5}},
    {"precision": "bf16", "sharding.stage": 2},
]
LAMB = [
    {"optimizer.always_adapt": False, "optimizer.no_decay": ["starts"]},
    {"optimizer.always_adapt": False, "optimizer.weight_decay": 0.0},
    {"optimizer.master_param_norm": False, "precision": "bf16"},
]
BASE = {"task._target_": f"{__name__}.Drift", "batch.size": 4, "optimizer.lr": 0.01}
RUNS = [BASE | {"optimizer": "adamw"} | keys for keys in SHARED]
RUNS += [BASE | {"optimizer": "lamb"} | keys for keys in SHARED + LAMB]


def in_float64(keys):
    config = configure(keys)
    task, model = make(config)
    formulas = Formulas(config, dict(model.named_parameters()))
    for step in range(config.train.steps):
        batch = task.collate(range(4 * step, 4 * step + 4), [])
        _, gradients = clipped({name: batch[name].double() / 4 for name in SHAPES}, config.clip.max_norm)
        formulas.step(gradients, config.optimizer.lr, torch.bfloat16)
    return {name: p.float() for name, p in formulas.p.items()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_every_option_follows_the_formulas(ranks, backend):
    runs = RUNS if backend == "torch" else RUNS[ranks - 1 :: 3]  # The interpreter is slow: each option once.
    steps = 100 if (ranks, backend) == (1, "torch") else 20
    runs = [run | {"ops.backend": backend, "train.steps": steps} for run in runs]
    for keys, result in zip(runs, train_each(ranks, runs), strict=True):
        torch.testing.assert_close(result.weights, in_float64(keys), rtol=1e-5, atol=1e-5)


def test_a_pattern_that_matches_nothing_is_pointed_out():
    (warning,) = train(1, BASE | {"optimizer.no_decay": ["LayerNorm"], "train.steps": 1}).warnings
    assert "optimizer.no_decay: 'LayerNorm' matches no trainable parameter" in warning
