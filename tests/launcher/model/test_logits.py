"""A user's wide head and cross-entropy are fused where that is possible, and give torch's results everywhere."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.model import logits
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from gacc.ops import direct, fused, projected_loss
from tests import toys
from tests.ops.scratch import DEVICE
from tests.ranks import configure, on_ranks, train
from tests.reference import assert_same_run, reference

CLASSES = 4099
LABELS = torch.tensor([[4098, -100, 7, -100], [-100, 0, 7, 4096], [-100] * 4])
ALL, LABELLED, WHOLE = 12, 5, "whole"


def ce(x, labels, **options):
    return F.cross_entropy(x.flatten(0, -2), labels.flatten(), **options)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * grad * x / x.numel()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def copied_without_gradients(x, y):
    with torch.no_grad():
        copy = x[:, :-1].contiguous()
    return ce(copy, y[:, 1:]) + ce(x, y)


def node_hooked(x, y):
    x.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    return ce(x, y)


def other_data(x, y):
    x.data = 2 * x.data
    return ce(x, y)


def changed_through_a_view(x, y):
    other, flat = x.clone(), x.view(-1, CLASSES)
    x[0].mul_(3)
    return ce(flat, y) + 2 * ce(other, y)


def changed_labels(x, y):
    y[0, 1] = 9
    return ce(x, y)


def hooked_later(x, y):
    loss = ce(x, y)
    x.register_hook(lambda grad: 3 * grad)
    return loss


def penalised(x, y):
    loss = ce(x, y, reduction="sum")
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def saved(x, y):
    torch.save(x, file := io.BytesIO())
    assert "tensor" in repr(x)
    return ce(x, y) + torch.load(io.BytesIO(file.getvalue())).detach().sum() + x.tolist()[0][0][0]


CASES = {
    "sum": (lambda x, y: ce(x.float(), y, reduction="sum"), LABELLED),
    "mean": (lambda x, y: nn.CrossEntropyLoss()(x.view(-1, x.size(-1)), y.view(-1)), LABELLED),
    "a row": (lambda x, y: ce(x[1:2], y[1:2]), 3),
    "shifted": (lambda x, y: ce(x[..., :-1, :].contiguous(), y[:, 1:]), 9),
    "strided": (lambda x, y: ce(x[:, ::2].to(torch.float32), y[:, ::2]), 3),
    "another ignored": (lambda x, y: ce(x, y.clamp(min=0), ignore_index=0), ALL),
    "changed labels": (changed_labels, ALL),
    "hooked later": (hooked_later, LABELLED),
    "second derivative": (penalised, LABELLED),
    "read later": (lambda x, y: ce(x, y) + x.logsumexp(-1).square().mean(), LABELLED),
    "no label": (lambda x, y: ce(x[2:], y[2:], reduction="sum"), WHOLE),
    "smoothed": (lambda x, y: ce(x, y, label_smoothing=0.1), WHOLE),
    "weighted": (lambda x, y: ce(x, y, weight=torch.arange(CLASSES, device=DEVICE) + 1.0), WHOLE),
    "each": (lambda x, y: ce(x, y, reduction="none").square().sum(), WHOLE),
    "scaled": (lambda x, y: ce(x / 2, y), WHOLE),
    "fewer classes": (lambda x, y: ce(x[..., :8], y.clamp(max=7)), WHOLE),
    "classes first": (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), WHOLE),
    "in place": (changed_through_a_view, WHOLE),
    "own function": (lambda x, y: Square.apply(x), WHOLE),
    "checkpointed": (lambda x, y: checkpoint(ce, x, y, use_reentrant=False), WHOLE),
    "reversed": (lambda x, y: ce(Reversed.apply(x), y), WHOLE),
    "no gradient": (copied_without_gradients, WHOLE),
    "node hooked": (node_hooked, WHOLE),
    "other data": (other_data, WHOLE),
    "shape in place": (lambda x, y: ce(x.transpose_(0, 1).unsqueeze_(0), y.t()) * x.dim(), WHOLE),
    "saved": (saved, WHOLE),
}


@pytest.fixture
def projected(monkeypatch):
    """The number of rows in each call of the fused loss."""
    rows, loss = [], projected_loss.loss
    monkeypatch.setattr(projected_loss, "loss", lambda x, *rest: rows.append(len(x)) or loss(x, *rest))
    with fused.using("reference"):
        yield rows


def run(loss, deferring, frozen=False, dtype=torch.float32, labels=LABELS):
    torch.manual_seed(0)
    head = nn.Linear(6, CLASSES).to(DEVICE, dtype).requires_grad_(not frozen)
    hidden = torch.randn(3, 4, 6).to(DEVICE).requires_grad_()
    if deferring:
        direct.install(head, {}, logits.DeferringLinear)
    placed = labels.to(DEVICE, copy=True)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32), logits.fusing([placed], [labels]):
        result = loss(head(hidden), placed)
    result.backward()
    return result, hidden.grad, head.weight.grad, head.bias.grad


@pytest.mark.parametrize("case", CASES)
def test_any_use_of_the_logits_gives_torchs_loss_and_gradients(projected, case):
    loss, rows = CASES[case]
    torch.testing.assert_close(run(loss, True), run(loss, False), rtol=1e-4, atol=1e-5)
    assert projected == ([] if rows == WHOLE else [rows])


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x[:, :, :].float()], ids=["as they are", "a view"])
def test_a_compiled_loss_gets_the_values_in_one_graph(projected, prepare):
    compiled = torch.compile(ce, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(run(lambda x, y: compiled(prepare(x), y), True), run(ce, False))


def test_taking_the_memory_before_the_values_is_an_error_and_no_crash(projected):
    with pytest.raises(RuntimeError, match="data pointer"):
        run(lambda x, y: torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x)).sum(), True)


def test_labels_that_take_the_place_of_the_batchs_own_are_not_taken_for_them(projected):
    head = nn.Linear(6, CLASSES)
    direct.install(head, {}, logits.DeferringLinear)
    for _ in range(20):
        with logits.fusing(batch := [LABELS.clone()], [LABELS]):
            for _ in range(3):
                batch[0] = batch[0].roll(1, 1)
            ce(head(torch.ones(3, 4, 6)), batch[0])
    assert projected == [ALL] * 20


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion ends the CUDA context")
def test_a_change_of_the_labels_that_the_host_cannot_see_is_an_error(projected):
    with pytest.raises(RuntimeError, match="changed its labels"):
        run(lambda x, y: (y.data.fill_(1), ce(x, y))[1], True)


def test_a_teachers_logits_do_not_wait():
    head = nn.Linear(6, CLASSES).requires_grad_(False)
    direct.install(head, {}, logits.DeferringLinear)
    with fused.using("reference"), logits.fusing({}, None):
        assert type(head(torch.ones(6))) is torch.Tensor


@pytest.mark.parametrize("options", [{"frozen": True}, {"dtype": torch.bfloat16}], ids=str)
def test_a_frozen_or_low_precision_head_is_fused_and_its_logits_never_exist(projected, monkeypatch, options):
    monkeypatch.setattr(direct, "linear", None)
    torch.testing.assert_close(run(ce, True, **options), run(ce, False, **options), rtol=2e-2, atol=2e-3)
    assert projected == [LABELLED]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a bad index ends the CUDA context")
@pytest.mark.parametrize("label", [-1, CLASSES])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_label_out_of_range_is_an_error(projected, label, is_known):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        run(lambda x, y: ce(x, y if is_known else y.clone()), True, labels=LABELS.masked_fill(LABELS == 7, label))


def test_logits_that_outlive_the_forward_keep_the_values_of_its_weights(projected):
    head, hidden = nn.Linear(6, CLASSES), torch.randn(2, 6)
    expected = head(hidden)
    direct.install(head, {}, logits.DeferringLinear)
    with logits.fusing({}, None):
        kept = head(hidden).float().view(1, 2, -1)
        hidden.zero_()
    head.weight.data.zero_()
    torch.testing.assert_close(kept[0], expected)
    assert type(head(hidden)) is type(copy.deepcopy(head)(hidden)) is torch.Tensor


class Wide(toys.Awkward):
    """With `twice`, the first logits wait through a second forward, and then are read."""

    def __init__(self, twice=False):
        super().__init__()
        self.twice = twice

    def model(self):
        model = super().model()
        model.embed, model.head = nn.Embedding(CLASSES, toys.WIDTH), nn.Linear(toys.WIDTH, CLASSES)
        model.head.weight = model.embed.weight
        return model

    def loss(self, model, batch):
        if not self.twice:
            return super().loss(model, batch)
        first, second = model(batch["ids"]), model(batch["ids"].flip(1))
        return self.score(first[batch["ids"] >= 0][None], batch) + self.score(second, batch)

    def outline(self, samples):
        return self.model(), {name: torch.zeros(samples, 50, dtype=torch.int64) for name in ("ids", "labels")}


WIDE = {"task._target_": f"{__name__}.Wide", "accumulation.steps": 2, "optimizer": "sgd", "optimizer.lr": 0.1}


@pytest.mark.parametrize(
    "keys",
    [
        {"sharding.stage": 2},
        {"sharding.stage": 3, "sharding.embeddings": True},
        {"sharding.stage": 3, "sharding.embeddings": True, "task.twice": True},
        {"pipeline.stages": 2},
    ],
    ids=str,
)
def test_a_run_equals_plain_pytorch(keys):
    assert_same_run(train(2, WIDE | keys), reference(WIDE | keys))


def fused_rows(config, world):
    from gacc.launcher.build.job import build_job
    from gacc.launcher.training.step import Step

    rows, loss = [], projected_loss.loss
    projected_loss.loss = lambda x, *rest: rows.append(len(x)) or loss(x, *rest)
    job = build_job(config, world)
    return Step(job).run(next(job.state.train.stream()), 0).totals.terms, sum(rows)


@pytest.mark.parametrize("on", [True, False])
def test_a_run_projects_only_the_labelled_rows_unless_fusing_is_off(on):
    ((terms, rows),) = on_ranks(1, fused_rows, WIDE | {"ops.fused": on})
    assert rows == terms * on


def test_the_plan_counts_the_memory_that_fusing_saves():
    def activations(on):
        config = configure(WIDE | {"ops.fused": on, "device": "cpu"})
        return predict(config, assume(config)).stages[1].memory.activations

    assert 0 < activations(True) < 0.7 * activations(False)
