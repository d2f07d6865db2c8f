"""The loss goes by chunks exactly where the logits are a linear layer's output, scaled or capped."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

pytest.importorskip("transformers")

from gacc.launcher.model import blocks
from gacc.ops import fused, projected_loss
from tests.recipes.backbones.hf.models import task_of, write
from tests.recipes.samples import WORDS, edit_json, first_batch, their_loss


@pytest.fixture
def chunks(monkeypatch):
    """The number of rows in each chunk of logits that the loss computes."""
    rows, project = [], projected_loss._project
    monkeypatch.setattr(projected_loss, "CHUNK", {"cpu": 5 * len(WORDS)})
    monkeypatch.setattr(projected_loss, "_project", lambda x, *rest: rows.append(len(x)) or project(x, *rest))
    with fused.using("reference"):
        yield rows


def assert_is_the_models_own(task, model):
    batch = first_batch(task)
    ours, theirs = task.loss(model, batch), their_loss(model, batch)
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(loss, list(model.parameters()), allow_unused=True) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    (hits,) = task.metrics(model, batch | {"labels": task.backbone.logits(model, batch).argmax(-1)}).values()
    assert hits == task.count(batch)


@pytest.mark.parametrize(
    ("kind", "is_plain"),
    [("llama", True), ("mamba", True), ("bert", True), ("gemma2", True), ("cohere", True), ("esm", False)],
)
def test_the_loss_is_chunked_only_if_at_most_a_scale_and_a_cap_follow_the_head(tmp_path, chunks, kind, is_plain):
    write(tmp_path, kind)
    if kind == "gemma2":
        edit_json(tmp_path / "config.json", final_logit_softcapping=0.7)
    task = task_of(tmp_path)
    model, batch = task.model(), first_batch(task)
    assert task.describe()["loss"].startswith("in chunks" if is_plain else "on whole logits")
    task.loss(task.model().requires_grad_(False), batch)  # A trained head's chunks are at least as long as it is wide.
    assert sum(chunks) == is_plain * task.count(batch) and max(chunks, default=0) <= 5
    assert_is_the_models_own(task, model)
    assert_is_the_models_own(task_of(tmp_path), model)  # With no trial forward to go by.


def scale_in_place(model, inputs, output):
    output.logits.mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(lambda head, inputs, logits: 2 * logits),
        lambda model: model.lm_head.register_forward_pre_hook(lambda head, inputs: 2 * inputs[0]),
        lambda model: model.lm_head.register_full_backward_hook(lambda head, grads, _: (2 * grads[0],)),
        lambda model: model.register_forward_hook(scale_in_place),
        lambda model: blocks.wrap(model, [model], compiled=False, recomputed=True),
    ],
)
def test_a_head_that_changes_after_the_trial_keeps_its_own_loss(tmp_path, chunks, change):
    write(tmp_path, "llama")
    task = task_of(tmp_path)
    change(model := task.model())
    assert_is_the_models_own(task, model)
    assert not chunks


def test_ops_fused_false_takes_whole_logits(tmp_path, chunks):
    write(tmp_path, "llama")
    task = task_of(tmp_path)
    with fused.using("plain"):
        assert_is_the_models_own(task, task.model())
        assert not chunks and "ops.fused=false" in task.describe()["loss"]


def test_a_plan_counts_the_chunks(tmp_path, chunks):
    write(tmp_path, "llama")
    task = task_of(tmp_path)
    with FakeTensorMode():
        task.loss(*task.outline(3))
    assert sum(chunks) == 3 * 16


def test_metrics_never_call_a_plain_head_on_all_rows(tmp_path, chunks, monkeypatch):
    write(tmp_path, "llama")
    task, shapes, linear = task_of(tmp_path), [], torch.nn.functional.linear
    model, batch = task.model(), first_batch(task)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *x: shapes.append((y := linear(*x)).shape) or y)
    task.metrics(model, batch)
    assert max(shape.numel() for shape in shapes if shape[-1] == len(WORDS)) == 5 * len(WORDS)
