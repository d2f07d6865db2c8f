import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.ops import backends, cross_entropy, fused, projected_loss
from gacc.ops.cross_entropy import UNSCALED, Scaling
from gacc.ops.divergence import Divergence, Logits, in_tiles
from gacc.ops.kernels import divergence as kernel
from tests.ops.scratch import DEVICE
from tests.ops.test_fused import assert_near, randn


def heads(classes, dtype):
    torch.manual_seed(0)
    return [nn.Linear(width, count, device=DEVICE, dtype=dtype) for width, count in zip((4, 6), classes, strict=True)]


def exact(student, teacher, labels, settings):
    common = min(student.size(1), teacher.size(1))
    kept = labels >= 0
    log_q, log_p = (F.log_softmax(x[kept, :common] / settings.temperature, 1) for x in (student, teacher.detach()))
    divergence = F.kl_div(*((log_p, log_q) if settings.reverse else (log_q, log_p)), log_target=True, reduction="sum")
    hard = F.cross_entropy(student, labels, reduction="sum")
    return settings.temperature**2 * divergence + settings.hard_weight * hard


@pytest.mark.parametrize("mode", ["plain", "reference", "kernels"])
@pytest.mark.parametrize(
    ("dtype", "classes", "settings", "scalings"),
    [
        (torch.float32, (70, 70), Divergence(), (UNSCALED, UNSCALED)),
        (torch.float32, (70, 45), Divergence(2.0, True, 0.3), (Scaling(2.0, 3.0), Scaling(0.5))),
        (torch.float32, (45, 70), Divergence(0.5, False, 1.0), (Scaling(2.0), Scaling(2.0, 3.0))),
        (torch.bfloat16, (64, 64), Divergence(2.0, True), (UNSCALED, UNSCALED)),
        (torch.float16, (64, 64), Divergence(2.0, False, 0.5), (UNSCALED, UNSCALED)),
    ],
    ids=str,
)
def test_the_loss_equals_float64_in_both_directions(monkeypatch, mode, dtype, classes, settings, scalings):
    monkeypatch.setattr(kernel, "BLOCK", 32)
    monkeypatch.setitem(projected_loss.CHUNK, torch.device(DEVICE).type, 4 * 70)
    monkeypatch.setitem(cross_entropy._TILE, torch.device(DEVICE).type, 3 * 70)
    decoders = heads(classes, dtype)
    hidden = [(3 * randn(9, width)).to(dtype).requires_grad_() for width in (4, 6)]
    labels = torch.tensor([0, 44, 7, -100, 33, 1, 2, 40, 9], device=DEVICE)
    projections = list(map(fused.Projection, hidden, decoders, scalings))
    leaves = [hidden[0], *decoders[0].parameters()]
    with fused.using(mode):
        loss = fused.linear_divergence(*projections, labels, settings)
        with torch.no_grad():
            assert fused.linear_divergence(*projections, labels, settings) == loss
    logits = [
        x.scaling.apply(F.linear(*(t.double() for t in (x.hidden, *x.decoder.parameters())))) for x in projections
    ]
    wanted = exact(*logits, labels, settings)
    gradients = torch.autograd.grad(3 * wanted, leaves)
    (3 * loss).backward()
    assert_near([loss, *(leaf.grad for leaf in leaves)], [wanted, *(x.double() for x in gradients)], dtype)
    assert hidden[1].grad is None and decoders[1].weight.grad is None


def test_a_teacher_that_rules_tokens_out_gives_finite_numbers():
    student = torch.zeros(1, 16, device=DEVICE)
    teacher = torch.tensor([[0.0] + [-1e4] * 15], device=DEVICE)
    for run in kernel.run, in_tiles:
        own = Logits(student.clone(), UNSCALED)
        loss = run(own, Logits(teacher, UNSCALED), torch.zeros(1, dtype=torch.int64, device=DEVICE), Divergence(), 1.0)
        assert loss.item() == pytest.approx(2.7726, abs=1e-4) and own.values.sum().abs() < 1e-6


def test_the_start_up_check_finds_a_wrong_kernel(monkeypatch):
    backends.check_divergence(torch.float32, torch.device(DEVICE))
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *given: run(*given[:3], given[3]._replace(reverse=False), given[4]))
    with pytest.raises(backends.BackendError, match="distillation"):
        backends.check_divergence(torch.float32, torch.device(DEVICE))
