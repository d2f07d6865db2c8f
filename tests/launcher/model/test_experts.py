"""Stacked experts in a user's own task: their gradients on real ranks, their adapters, Muon, and older runs."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from gacc.launcher.check.formulas import Formulas
from gacc.launcher.model import parameters
from tests import ranks
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import go_each, rows, saved
from tests.launcher.model.expert_toys import Routed
from tests.reference import assert_same_run, make, reference

ROUTED = {"task._target_": "tests.launcher.model.expert_toys.Routed"}
GROUPED = {"task._target_": "tests.launcher.model.expert_toys.Grouped"}
SGD = {"optimizer": "sgd", "optimizer.lr": 0.3, "clip.max_norm": None}
LORA = SGD | {"lora.rank": 3}
MUON = {"optimizer": "muon", "optimizer.lr": 0.03}
LAYOUTS = [
    {"sharding.stage": 3, "activation_checkpointing": "selective", "accumulation.steps": 2},
    {"sharding.stage": 2, "activation_checkpointing": True, "ops.fused": False},
    {"sharding.stage": 0, "bucket.direct": False},
]


def losses_of(run):
    return [row["loss"] for row in rows(run) if row["kind"] == "train"]


def test_every_layout_gives_the_run_of_a_plain_loop():
    wanted = reference(ROUTED | SGD)
    for result in ranks.train_each(2, [GROUPED | SGD | layout for layout in LAYOUTS]):
        assert_same_run(result, wanted)


def train_with_a_quick_compiler(config, world):
    with torch.compiler.set_stance(force_backend="aot_eager"):
        return ranks._train(config, world, None)


@pytest.mark.slow
def test_compiled_blocks_give_it_too():
    (result,) = ranks.on_ranks(1, train_with_a_quick_compiler, GROUPED | SGD | {"compile": True})
    assert_same_run(result, reference(ROUTED | SGD))


@pytest.mark.slow
def test_no_layout_changes_the_dropout_of_quantised_experts_adapters():
    keys = ROUTED | LORA | {"lora.targets": ["experts"], "lora.quantize": "nf4", "lora.dropout": 0.3}
    wanted, undropped = ranks.train_each(1, [keys, keys | {"lora.dropout": 0.0}])
    assert wanted.column("loss")[-1] != pytest.approx(undropped.column("loss")[-1], abs=1e-3)
    for result in ranks.train_each(2, [keys | layout for layout in LAYOUTS[:2]]):
        assert result.column("loss") == pytest.approx(wanted.column("loss"), abs=1e-5)
        assert not result.warnings


def test_muon_takes_each_expert_as_a_matrix_and_leaves_the_biases():
    keys = GROUPED | MUON | {"train.steps": 1, "clip.max_norm": None, "sharding.stage": 3}
    result = ranks.train(2, keys)
    config = ranks.configure(keys | ROUTED)
    task, model = make(config)
    batch = task.collate(range(config.batch.size), None)
    (task.loss(model, batch) / task.count(batch)).backward()
    specs = {spec.name: spec for spec in parameters.describe(model, torch.float32, list(model.blocks))}
    formulas = Formulas(config.optimizer, specs)
    for name, stack in model.blocks[1].experts.named_parameters("blocks.1.experts"):
        parts = [part.detach().clone().requires_grad_() for part in stack]
        for part, gradient in zip(parts, stack.grad, strict=True):
            part.grad = gradient
        options = {"lr": 0.03, "weight_decay": 0.1}
        if name.endswith("bias"):
            torch.optim.AdamW(parts, **options).step()
        else:
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                torch.optim.Muon(parts, adjust_lr_fn="match_rms_adamw", **options).step()
        by_formula = stack.flatten() + formulas.change(name, stack.detach().flatten(), stack.grad.flatten(), 0.03, 1)
        for actual in result.weights[name], by_formula.float().view_as(stack):
            torch.testing.assert_close(actual, torch.stack(parts), rtol=0, atol=1e-4)


def fixture(name, tmp_path):
    """Two updates of a run. It stands for users' runs: never make it anew."""
    return shutil.copytree(Path(__file__).parents[1] / "checkpoint" / name, tmp_path / name)


def manifest_of(run):
    return json.loads((run / "checkpoints/step-4/manifest.json").read_text())


def test_runs_from_before_experts_had_adapters_or_muon_go_on_as_they_were(tmp_path):
    """Release 92f0438 made the fixtures and these losses."""
    muon, adapter = fixture("experts-muon", tmp_path), fixture("experts-lora", tmp_path)
    runs = [
        (tmp_path / "moments", ROUTED | MUON | {"checkpoint.init_from": str(muon), "checkpoint.init_moments": True}),
        (tmp_path / "onwards", ROUTED | LORA | {"checkpoint.init_from": str(adapter)}),
        *(
            (run, ROUTED | keys | {"train.steps": steps})
            for steps in (3, 4)
            for run, keys in ((muon, MUON), (adapter, LORA))
        ),
    ]
    outcomes = go_each(1, runs)
    assert not any(isinstance(outcome, Exception) for outcome in outcomes), outcomes
    assert losses_of(muon) == pytest.approx([4.893746, 4.131451, 3.139927, 2.659092], abs=1e-5)
    assert losses_of(adapter) == pytest.approx([2.971747, 3.02986, 3.21144, 2.88822], abs=1e-5)
    for run in adapter, tmp_path / "onwards":
        assert manifest_of(run)["format"] == 2
        assert not any("_lora" in name for name in saved(run))


def test_a_checkpoint_of_format_5_resumes_and_exports(tmp_path):
    run = fixture("format-5", tmp_path)
    assert gacc_here("export", run, tmp_path / "out").status == 0
    go_each(1, [(run, ROUTED | LORA)])
    assert losses_of(run) == pytest.approx([2.971748, 3.014235, 3.240904, 2.880138], abs=1e-5)
    assert manifest_of(run)["format"] == 5

    task = Routed()
    model = task.model()
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=False)
    batch = task.collate(range(14, 21), None)
    assert (task.loss(model, batch) / task.count(batch)).item() == pytest.approx(3.240904, abs=1e-5)
