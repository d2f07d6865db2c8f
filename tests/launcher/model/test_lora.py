"""LoRA on a user's own task, against `peft`."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from gacc.launcher.assembly.instantiate import make_model
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.schema import Lora
from gacc.launcher.errors import InputError
from gacc.launcher.model import lora
from gacc.ops import fused
from tests import ranks
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, go_each, rows, saved
from tests.toys import Awkward, Deferred

peft = pytest.importorskip("peft")

RUN = {"optimizer": "sgd", "optimizer.lr": 0.3, "clip.max_norm": None, "lora.rank": 3}


def adapted(model, **settings):
    lora.adapt(None, model, Lora(rank=2, **settings), 0)
    for name, parameter in model.named_parameters():
        if name.endswith(lora.UP):
            nn.init.normal_(parameter)
    return model


def whole_batch(task, start=0, count=7):
    samples = task.dataset("train")
    return task.collate([samples[index % len(samples)] for index in range(start, start + count)], [0] * count)


def with_peft(task, targets, also_train=()):
    """The losses of four updates, and the trained model."""
    ours, model = make_model(task, 0, Lora(rank=3, targets=targets)), make_model(task, 0)
    names = [name for name, module in ours.named_modules() if isinstance(module, lora.Adapted)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=6, target_modules=names), model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or name in also_train)
        if "lora_A" in name:
            parameter.data.copy_(ours.get_parameter(name.replace(".default", "")))
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3), []
    for step in range(4):
        optimizer.zero_grad()
        (loss := task.loss(model, batch := whole_batch(task, 7 * step)) / task.count(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_any_task_trains_and_exports_as_with_peft(tmp_path):
    tasks = {Awkward: {}, Deferred: {"task._target_": "tests.toys.Deferred"}}
    choices = [(None, []), (["blocks.1.up", "head"], ["gain"])]
    layouts = [{"sharding.stage": 3, "activation_checkpointing": True}, {"pipeline.stages": 2}]
    cases = [(task, choice, layout) for task in tasks for choice in choices for layout in layouts]
    runs = [
        (tmp_path / str(index), RUN | tasks[task] | {"lora.targets": targets, "lora.also_train": more} | layout)
        for index, (task, (targets, more), layout) in enumerate(cases)
    ]
    go_each(2, runs)
    for (kind, choice, _), (run, _) in zip(cases, runs, strict=True):
        losses, theirs = with_peft(task := kind(), *choice)
        assert [row["loss"] for row in rows(run) if row["kind"] == "train"] == pytest.approx(losses, abs=1e-5)
        assert (
            gacc_here("export", run, run / "merged").status
            == gacc_here("export", run, run / "a", "--adapter").status
            == 0
        )
        merged, ids = make_model(task, 0), whole_batch(task)["ids"]
        merged.load_state_dict(load_file(run / "merged/model.safetensors"), assign=True)  # It unties the head.
        for model in merged, peft.PeftModel.from_pretrained(make_model(task, 0), run / "a"):
            torch.testing.assert_close(model(ids), theirs(ids), rtol=0, atol=1e-4)


def test_first_values_are_those_of_nn_linear_and_of_no_change():
    model = nn.Sequential(nn.Linear(400, 300))
    before = model(x := torch.randn(3, 400))
    lora.adapt(None, model, Lora(rank=50), 0)
    down = model[0].lora_A.weight
    assert 0.049 < down.abs().max() <= 0.05 and down.std().item() == pytest.approx(0.05 / 3**0.5, rel=0.02)
    assert model[0].lora_scale == 2 and [name for name, p in model.named_parameters() if p.requires_grad] == [
        "0.lora_A.weight",
        "0.lora_B.weight",
    ]
    torch.testing.assert_close(model(x), before)


def test_layers_that_read_the_weight_do_not_skip_the_adapter():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    merged, x = copy.deepcopy(block), torch.randn(2, 5, 8)
    adapted(block)
    for name in "self_attn.out_proj", "linear1", "linear2":
        layer = block.get_submodule(name)
        merged.get_submodule(name).weight.data += 2 * layer.lora_B.weight @ layer.lora_A.weight
    block(x).square().sum().backward()
    assert block.self_attn.out_proj.lora_B.weight.grad.any() and lora.read_directly(block) == ["self_attn.out_proj"]
    with torch.no_grad():  # In eval mode torch takes a fused path, which calls none of the three.
        torch.testing.assert_close(block.eval()(x), merged(x), rtol=1e-4, atol=1e-4)
    head, labels = adapted(nn.Linear(8, 11)), torch.arange(10).view(2, 5)
    expected = F.cross_entropy(head(x).flatten(0, 1), labels.flatten(), reduction="sum")
    torch.testing.assert_close(fused.linear_cross_entropy(x, head, labels), expected)
    assert fused.linear_argmax(x, head).equal(head(x).argmax(-1))


def test_the_fused_layer_has_the_first_and_second_derivatives_of_the_plain_one():
    layer, x, results = adapted(nn.Linear(4, 5)), torch.randn(2, 3, 4, requires_grad=True), []
    leaves = x, layer.lora_A.weight, layer.lora_B.weight
    for mode in "plain", "reference":
        with fused.using(mode):
            first = torch.autograd.grad(layer(x).tanh_().sum(), leaves, create_graph=True)
        results.append([*first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_compiled_layer_keeps_the_scale():
    layer, x = adapted(nn.Linear(4, 6, bias=False)), torch.randn(5, 4)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer)(x), layer(x))


def test_the_default_leaves_out_teachers_and_routers():
    router = type("Router", (nn.Linear,), {"forward": lambda self, x: F.linear(x, self.weight).topk(1)})
    model = adapted(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False), router(2, 2)))
    assert [isinstance(layer, lora.Adapted) for layer in model] == [True, False, False]
    (own := adapted(router(2, 2)))(torch.ones(2)).values.backward()
    assert own.lora_A.weight.grad.any() and lora.read_directly(own) == []
    with pytest.raises(InputError, match=r"lora\.dropout cannot act on a Router"):
        adapted(router(2, 2), dropout=0.1)


def test_dropout_acts_on_the_input_of_the_adapter_and_only_in_training():
    layer, x = adapted(nn.Linear(6, 4), dropout=0.5), torch.randn(5, 6)
    base = F.linear(x, layer._parameters["weight"], layer.bias)
    torch.manual_seed(0)
    expected = base + 2 * layer.lora_B(layer.lora_A(F.dropout(x, 0.5)))
    torch.manual_seed(0)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer.eval()(x), base + 2 * layer.lora_B(layer.lora_A(x)))


def test_frozen_weights_are_held_in_the_working_precision_with_no_state():
    job = build_job(ranks.configure(RUN | {"precision": "bf16", "optimizer": "adamw"}), ALONE)
    named = dict(job.root.model.named_parameters())
    assert named["blocks.0.up.weight"].dtype == torch.bfloat16 and named["blocks.0.norm.weight"].dtype == torch.float32
    assert all(lora.is_adapter(piece.name) for piece in job.state.shard.pieces)
    assert job.state.lora == build_job(ranks.configure(RUN), ALONE).state.lora  # No precision changes the digests.


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"lora.targets": ["up", "q_proj"]},
            r"lora\.targets: 'q_proj' matches no linear layer\. The model has blocks\.\*\.up",
        ),
        ({"lora.targets": ["norm"]}, "'norm' matches no linear layer"),
        ({"lora.also_train": ["lm_head"]}, r"lora\.also_train: 'lm_head' matches no parameter"),
        ({"lora.also_train": ["blocks"]}, "no layer left to adapt"),
        ({"lora.rank": None, "lora.alpha": 8}, r"lora\.alpha is set, and LoRA is off"),
        ({"lora.targets": []}, r"lora\.targets cannot be \[\]"),
    ],
)
def test_bad_keys_are_named(keys, words):
    with pytest.raises(InputError, match=words):
        build_job(ranks.configure(RUN | keys), ALONE)


def test_a_resume_needs_the_same_adapter_and_base(tmp_path):
    changes = {
        "lora.rank=3, not 2": {"lora.rank": 2},
        "lora.alpha=6, not 1": {"lora.alpha": 1},
        "holds only a LoRA adapter": {"lora.rank": None},
        "only one of them trains gain": {"lora.also_train": ["gain"]},
        "has blocks.0.down.lora_A.weight": {"lora.targets": ["up"]},
        "The base model has changed": {"seed": 1, "checkpoint.allow_new_data": True},
    }
    runs = [(tmp_path / "a", RUN | keys) for keys in ({"train.steps": 2}, *changes.values())]
    runs += [(tmp_path / "b", {"train.steps": 2, "optimizer": "sgd"}), (tmp_path / "b", RUN)]
    _, *errors, _, last = go_each(1, runs)
    assert [words for words, error in zip(changes, errors, strict=True) if words not in str(error)] == []
    assert "was trained without LoRA" in str(last)
    versions = [json.loads((tmp_path / run / "checkpoints/step-2/manifest.json").read_text())["format"] for run in "ab"]
    assert versions == [2, 1]


def test_a_checkpoint_of_format_2_resumes_and_exports(tmp_path):
    """The fixture is two updates of RUN over a kept base. It stands for users' runs: never make it anew."""
    old = shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-2", tmp_path / "old")
    go_each(1, [(old, RUN)])
    assert [row["loss"] for row in rows(old) if row["kind"] == "train"] == pytest.approx(
        [4.350023, 4.122026, 3.522606, 3.174994], abs=1e-5
    )
    assert gacc_here("export", old, tmp_path / "out").status == 0


def test_a_base_from_another_run_is_kept_once(tmp_path):
    whole, first, second = tmp_path / "whole", tmp_path / "first", tmp_path / "second"
    keys = RUN | {"checkpoint.init_from": str(whole), "sharding.stage": 3}
    go_each(2, [(whole, {}), (tmp_path / "unbroken", keys), (first, keys | {"train.steps": 2})])
    start, written = saved(whole), (first / "base/model.safetensors").stat().st_mtime_ns
    shutil.rmtree(whole)
    goes_on = RUN | {"checkpoint.init_from": str(first), "optimizer.lr": 0}
    go_each(1, [(first, keys), (second, goes_on)])
    assert (first / "base/model.safetensors").stat().st_mtime_ns == written
    for run in first, second:
        torch.testing.assert_close(saved(run), saved(tmp_path / "unbroken"))
    shutil.rmtree(first)
    assert gacc_here("export", second, tmp_path / "out").status == 0
    exported, trained = load_file(tmp_path / "out/model.safetensors"), saved(second)
    change = 2 * trained["weights/blocks.0.up.lora_B.weight"] @ trained["weights/blocks.0.up.lora_A.weight"]
    torch.testing.assert_close(exported["blocks.0.up.weight"], start["weights/blocks.0.up.weight"] + change)
    (second / "base/model.safetensors").write_bytes(b"cut")
    assert "frozen weights, and cannot be read" in gacc_here("export", second, tmp_path / "out").err
