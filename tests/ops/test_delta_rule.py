"""The chunked delta rule and the short convolution, against their definitions a token at a time."""

import sys
import types
from importlib.machinery import ModuleSpec
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gacc.ops import delta_kernel, delta_rule, fused
from gacc.ops.short_conv import short_conv
from tests.ops.scratch import DEVICE

LENGTHS = [3, 13, 1, 8, 4]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(delta_rule, "CHUNK", 4)


def recurrence(query, key, value, log_decay, log_beta, lengths):
    group = value.size(1) // key.size(1)
    query, key = (x.repeat_interleave(group, 1) for x in (query, key))
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    outputs = []
    for tokens in torch.arange(len(value)).split(lengths):
        state = value.new_zeros(value.size(1), key.size(2), value.size(2))
        for t in tokens.tolist():
            state = state * log_decay[t, :, None, None].exp()
            update = log_beta[t, :, None, None].exp() * (value[t, :, None] - key[t, :, None] @ state)
            state = state + key[t, :, :, None] * update
            outputs.append((query[t, :, None] @ state).squeeze(1) * key.size(2) ** -0.5)
    return torch.stack(outputs)


def inputs_of(dtype, decay=1.0):
    torch.manual_seed(0)
    tokens = sum(LENGTHS)
    vectors = [torch.randn(tokens, heads, width).to(dtype) for heads, width in ((2, 5), (2, 5), (4, 3))]
    gates = [-decay * (0.5 + torch.rand(tokens, 4)), F.logsigmoid(3 * torch.randn(tokens, 4))]
    gates = [gate.to(torch.promote_types(dtype, torch.float32)) for gate in gates]
    return [each.to(DEVICE) for each in vectors + gates]


def results(function, inputs):
    leaves = [each.to(DEVICE, copy=True).requires_grad_() for each in inputs]
    out = function(*leaves, LENGTHS)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out, *torch.autograd.grad(out, leaves, grad)]


def assert_same(function, reference, inputs, tolerance):
    expected = results(reference, [each.double() for each in inputs])
    for found, wanted in zip(results(function, inputs), expected, strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize(
    ("dtype", "decay", "tolerance"),
    [(torch.float64, 0.1, 1e-12), (torch.float32, 1.0, 1e-5), (torch.float32, 20.0, 1e-4), (torch.bfloat16, 1.0, 4e-3)],
)
def test_the_rule_has_the_values_and_gradients_of_its_recurrence(dtype, decay, tolerance):
    """Under a strong decay the gradient of the decay is tiny, and must not drown in the others' rounding."""
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same(delta_rule.gated_delta_rule, recurrence, inputs_of(dtype, decay), tolerance)


def test_a_decay_past_the_range_of_floats_gives_finite_gradients():
    assert all(each.isfinite().all() for each in results(delta_rule.gated_delta_rule, inputs_of(torch.float32, 1e4)))


@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution_starts_anew_with_each_sequence(taps):
    def one_at_a_time(x, weight, lengths):
        padded = [F.pad(sequence.T, (taps - 1, 0)) for sequence in x.split(lengths)]
        return F.silu(torch.cat([F.conv1d(each, weight[:, None], groups=6).T for each in padded]))

    assert_same(short_conv, one_at_a_time, [torch.randn(sum(LENGTHS), 6), torch.randn(6, taps)], 1e-6)


@pytest.mark.gpu
def test_heads_of_a_real_size_on_a_gpu(monkeypatch):
    """With flash-linear-attention, if that is installed."""
    monkeypatch.undo()
    vectors = [torch.randn(sum(LENGTHS), heads, 128).bfloat16() for heads in (2, 2, 4)]
    with fused.using("kernels"):
        assert_same(delta_rule.gated_delta_rule, recurrence, vectors + inputs_of(torch.float32, 0.1)[3:], 0.03)


@pytest.fixture
def install_fla(monkeypatch):
    """Puts a function in the place of flash-linear-attention's, and lets it take the CPU's tensors."""

    def install(kernel):
        stand_in = types.SimpleNamespace(__spec__=ModuleSpec("fla", None), chunk_gated_delta_rule=kernel)
        for name in ("fla", "fla.ops.gated_delta_rule"):
            monkeypatch.setitem(sys.modules, name, stand_in)

    monkeypatch.setattr(delta_kernel, "_suits", lambda value: True)
    monkeypatch.setattr(delta_kernel, "_TRIAL_LENGTHS", (6, 3))
    delta_kernel._is_sound.cache_clear()
    with fused.using("kernels"):
        yield install
    delta_kernel._is_sound.cache_clear()


def older(q, k, v, g, beta, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
    assert use_qk_l2norm_in_kernel and len(q) == 1 and k.shape[:3] == v.shape[:3] == g.shape == beta.shape
    lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
    return recurrence(q[0], k[0], v[0], g[0], beta[0].log(), lengths)[None], None


def newer(q, k, v, g, beta, cu_seqlens=None, cu_seqlens_cpu=None, **options):
    assert torch.equal(cu_seqlens.cpu(), cu_seqlens_cpu)
    return older(q, k, v, g, beta, cu_seqlens=cu_seqlens, **options)


def with_a_wrong_backward(q, k, v, g, **options):
    return older(q, k, v, 2 * g - g.detach(), **options)


def refusing(*_, **__):
    raise RuntimeError("not with this Triton")


def checkpointed_rule(*inputs):
    return checkpoint(delta_rule.gated_delta_rule, *inputs, use_reentrant=False)


def takes_fla():
    leaves = [each.requires_grad_() for each in inputs_of(torch.float32)]
    out = delta_rule.gated_delta_rule(*leaves, LENGTHS)
    return out.grad_fn.name() != "_DeltaRuleBackward"


@pytest.mark.parametrize("kernel", [older, newer])
def test_flash_linear_attention_is_called_as_its_signature_asks(install_fla, kernel):
    install_fla(kernel)
    assert_same(checkpointed_rule, recurrence, inputs_of(torch.float32), 1e-5)
    assert takes_fla()


@pytest.mark.parametrize(("kernel", "cause"), [(with_a_wrong_backward, "wrong values"), (refusing, "this Triton")])
def test_it_is_not_used_if_it_fails_the_trial(install_fla, caplog, kernel, cause):
    install_fla(kernel)
    assert_same(checkpointed_rule, recurrence, inputs_of(torch.float32), 1e-5)
    assert caplog.text.count(cause) == 1


def test_nor_without_kernels_nor_in_a_deterministic_run(install_fla, request):
    install_fla(older)
    with fused.using("reference"):
        assert not takes_fla()
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert not takes_fla()
