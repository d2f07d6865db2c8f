"""Each Triton kernel beside a plain copy and beside torch's own. Needs only torch and Triton."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gacc.ops import backends
from gacc.ops.dropout import Mask, keys
from gacc.ops.kernels import bias_gelu, cross_entropy, dropout, rms_norm, rotary, swiglu
from gacc.ops.kernels.add_norm import AddNorm
from gacc.ops.layout import round_up
from gacc.ops.optimizers import Lamb
from gacc.ops.rotary import plain as plain_rotary
from gacc.ops.shard import Piece, Rule, Shard, Update

Work = Callable[[], object]


class Case(NamedTuple):
    """One pass. Its calls are made as autograd makes them, without its own time."""

    name: str
    moved: int
    """The bytes that the kernel reads and writes."""
    ours: Work
    theirs: Work | None


def seconds(work: Work, device: torch.device, repeats: int = 20) -> float:
    """The median of five bursts. On a GPU the launches queue up, so the host's time is hidden."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    bursts = []
    for _ in range(6 if device.type == "cuda" else 2):
        wait()
        started = time.perf_counter()
        for _ in range(repeats if device.type == "cuda" else 1):
            work()
        wait()
        bursts.append((time.perf_counter() - started) / (repeats if device.type == "cuda" else 1))
    return statistics.median(bursts[1:])


def bert_lengths(layers: int, width: int, vocabulary: int) -> list[int]:
    block = [3 * width * width, 3 * width, width * width, *[4 * width * width] * 2, 4 * width, *[width] * 6]
    return [vocabulary * width, 512 * width, *block * layers, width * width, vocabulary]


@functools.cache
def copy_bandwidth(device: torch.device, elements: int) -> float:
    source = torch.randn(elements, device=device)
    target = torch.empty_like(source)
    return 8 * elements / seconds(lambda: target.copy_(source), device)


def _randn(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(*shape, device=device, dtype=torch.bfloat16)


def _backward_of(out: Tensor, leaves: list[Tensor], slope: Tensor | None = None) -> Work:
    return lambda: torch.autograd.grad(out, leaves, slope, retain_graph=True)


def optimizer_passes(device: torch.device, tiny: bool) -> list[Case]:
    """BERT-large's fp32 gradients, masters and moments, and its bf16 working weights."""
    lengths, pieces = [2100] if tiny else bert_lengths(24, 1024, 30522), []
    for index, length in enumerate(lengths):
        grad, master = torch.randn(length, device=device), torch.randn(length, device=device)
        pieces.append(Piece(str(index), 0, grad, master, master.bfloat16()))
    lamb = Lamb()
    shard = Shard(pieces, {piece.name: Rule() for piece in pieces}, lamb.moments, backends.load("triton"), device)
    update = Update(1, 1e-3, 1.0, frozenset(shard.rules))
    adam, ratios, passes = lamb.scalars(update), torch.ones(len(pieces), device=device), shard.passes

    masters, grads, weights = ([getattr(piece, kind) for piece in pieces] for kind in ("master", "grad", "weight"))
    for master, grad in zip(masters, grads, strict=True):
        master.grad = grad
    adamw, sgd = torch.optim.AdamW(masters, fused=True), torch.optim.SGD(masters, fused=True)

    def then_cast(optimizer: torch.optim.Optimizer) -> Work:
        return lambda: (optimizer.step(), torch._foreach_copy_(weights, masters))

    cases = [
        ("norm", 4, lambda: passes.grad_norms(1.0), lambda: torch._foreach_norm(grads)),
        ("AdamW", 30, lambda: passes.adamw(adam, update.used), then_cast(adamw)),
        ("LAMB moments", 24, lambda: passes.lamb_moments(adam, update.used, True), None),
        ("LAMB apply", 18, lambda: passes.lamb_apply(adam, update.used, ratios), None),
        ("SGD", 14, lambda: passes.sgd(update, 0.0, 0.0), then_cast(sgd)),
    ]
    return [Case(name, moved * sum(lengths), *both) for name, moved, *both in cases]


def _mask(device: torch.device, *lengths: int) -> Mask:
    return Mask(*(keys(torch.tensor(length, device=device), length) for length in lengths), 0.1)


def norm_passes(device: torch.device, tiny: bool, drops: bool = False) -> list[Case]:
    rows, width = (2, 32) if tiny else (65536, 1024)
    branch, residual, slope = (_randn(device, rows, width) for _ in range(3))
    low, mask = _randn(device, 2, width).unbind(), _mask(device, rows, width) if drops else None
    weight, bias = (x.float() for x in low)
    ctx: Any = SimpleNamespace(needs_input_grad=[True] * 4, set_materialize_grads=lambda _: None)
    ctx.save_for_backward = lambda *tensors: setattr(ctx, "saved_tensors", tensors)
    leaves = [x.detach().requires_grad_() for x in (branch, residual, *low)]

    def ours() -> object:
        return AddNorm.forward(ctx, branch, residual, weight, bias, 1e-5, mask)

    def theirs(branch: Tensor, residual: Tensor, *low: Tensor) -> Tensor:
        return F.layer_norm((F.dropout(branch, 0.1) if drops else branch) + residual, [width], *low)

    ours()
    name = "dropout, add and norm" if drops else "add and norm"
    return [
        Case(f"{name}, forward", 8 * branch.numel(), ours, lambda: theirs(branch, residual, *low)),
        Case(f"{name}, backward", (8 if drops else 6) * branch.numel(), lambda: AddNorm.backward(ctx, None, slope),
             _backward_of(theirs(*leaves), leaves, slope)),
    ]  # fmt: skip


def dropout_passes(device: torch.device, tiny: bool) -> list[Case]:
    x = _randn(device, *((2, 32) if tiny else (65536, 1024)))
    mask = _mask(device, *x.shape)
    return [
        Case("dropout, either direction", 4 * x.numel(), lambda: dropout.run(x, mask, None), lambda: F.dropout(x, 0.1))
    ]


def cross_entropy_passes(device: torch.device, tiny: bool) -> list[Case]:
    rows, vocabulary = (1, 50) if tiny else (4096, 30522)
    logits = _randn(device, rows, round_up(vocabulary))[:, :vocabulary]
    labels, one = torch.randint(vocabulary, (rows,), device=device), torch.ones((), device=device)
    log_sums, _ = cross_entropy.score(logits, labels)
    leaf = logits.contiguous().requires_grad_()
    return [
        Case("cross-entropy, forward", 2 * logits.numel(), lambda: cross_entropy.score(logits, labels),
             lambda: F.cross_entropy(leaf.detach().float(), labels, reduction="sum")),
        Case("cross-entropy, backward", 4 * logits.numel(),
             lambda: cross_entropy.differentiate(logits, labels, log_sums, one),
             _backward_of(F.cross_entropy(leaf.float(), labels, reduction="sum"), [leaf])),
    ]  # fmt: skip


def rms_norm_passes(device: torch.device, tiny: bool) -> list[Case]:
    rows, width = (2, 32) if tiny else (16384, 4096)
    branch, residual, slope = (_randn(device, rows, width) for _ in range(3))
    weight = (low := _randn(device, width)).float()
    total, _, scales = rms_norm.forward(branch, residual, weight, 1e-5)
    x, w = (tensor.detach().requires_grad_() for tensor in (total, low))
    return [
        Case("add and RMSNorm, forward", 8 * x.numel(), lambda: rms_norm.forward(branch, residual, weight, 1e-5),
             lambda: F.rms_norm(branch + residual, [width], low, 1e-5)),
        Case("add and RMSNorm, backward", 6 * x.numel(), lambda: rms_norm.backward(slope, None, total, weight, scales),
             _backward_of(F.rms_norm(x, [width], w, 1e-5), [x, w], slope)),
    ]  # fmt: skip


def rotary_passes(device: torch.device, tiny: bool) -> list[Case]:
    """The kernel's backward is its forward, turning the other way."""
    rows, heads, kv_heads, width = (2, 4, 2, 8) if tiny else (16384, 32, 8, 128)
    query, key = _randn(device, 1, rows, heads, width), _randn(device, 1, rows, kv_heads, width)
    cos, sin = torch.randn(2, rows, width // 2, device=device)
    return [
        Case("rotary, either direction", 4 * (query.numel() + key.numel()) + 8 * cos.numel(),
             lambda: rotary.turn(query, key, cos, sin, 1),
             lambda: (plain_rotary(query, cos, sin), plain_rotary(key, cos, sin))),
    ]  # fmt: skip


def swiglu_passes(device: torch.device, tiny: bool) -> list[Case]:
    gate, up, slope = (_randn(device, *((2, 48) if tiny else (16384, 14336))) for _ in range(3))
    g, u = (tensor.detach().requires_grad_() for tensor in (gate, up))
    return [
        Case("SwiGLU, forward", 6 * gate.numel(), lambda: swiglu.forward(gate, up), lambda: F.silu(gate) * up),
        Case("SwiGLU, backward", 10 * gate.numel(), lambda: swiglu.backward(slope, gate, up),
             _backward_of(F.silu(g) * u, [g, u], slope)),
    ]  # fmt: skip


def gelu_passes(device: torch.device, tiny: bool, approximate: str = "none") -> list[Case]:
    """Torch's forward has no bias, which its matrix product would add. Its backward sums the bias's gradient."""
    x, slope = (_randn(device, *((2, 48) if tiny else (32768, 4096))) for _ in range(2))
    bias, tanh = _randn(device, x.size(1)), approximate == "tanh"
    name = "bias and tanh GELU" if tanh else "bias and GELU"
    return [
        Case(f"{name}, forward", 4 * x.numel(), lambda: bias_gelu.forward(x, bias, tanh),
             lambda: F.gelu(x, approximate=approximate)),
        Case(f"{name}, backward", 6 * x.numel(), lambda: bias_gelu.backward(slope, x, bias, tanh)[1].sum(0),
             lambda: torch.ops.aten.gelu_backward(slope, x, approximate=approximate).sum(0)),
    ]  # fmt: skip


FAMILIES: dict[str, Callable[[torch.device, bool], list[Case]]] = {
    "GELU": gelu_passes,
    "tanh GELU": functools.partial(gelu_passes, approximate="tanh"),
    "RMSNorm": rms_norm_passes,
    "rotary": rotary_passes,
    "SwiGLU": swiglu_passes,
    "dropout": dropout_passes,
    "dropout, add and norm": functools.partial(norm_passes, drops=True),
    "add and norm": norm_passes,
    "cross-entropy": cross_entropy_passes,
    "optimizers": optimizer_passes,
}
"""The passes that share their tensors. Those of the layers are in bf16."""


def measure(family: str, device: torch.device, tiny: bool) -> dict[str, Any]:
    copy = copy_bandwidth(device, 5000 if tiny else 335_000_000)
    rows = []
    for name, moved, ours, theirs in FAMILIES[family](device, tiny):
        times = {"seconds": seconds(ours, device), "torch_seconds": theirs and seconds(theirs, device)}
        rows.append({"kernel": name, "bytes": moved, **times, "share_of_copy": moved / times["seconds"] / copy})
    return {"copy_bytes_per_second": copy, "kernels": rows}


def main(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("\nKernels: not timed, since there is no GPU")
        return
    reports = [measure(family, torch.device("cuda", 0), options.tiny) for family in FAMILIES]
    copy = reports[0]["copy_bytes_per_second"]
    print(f"\nKernels on {torch.cuda.get_device_name()}; a copy moves {copy / 1e9:.0f} GB/s\n")
    print("| kernel | ms | share of copy bandwidth | torch's own, ms |\n|---|---|---|---|")
    for row in (row for report in reports for row in report["kernels"]):
        theirs = f"{row['torch_seconds'] * 1e3:.3f}" if row["torch_seconds"] else ""
        print(f"| {row['kernel']} | {row['seconds'] * 1e3:.3f} | {row['share_of_copy']:.0%} | {theirs} |")
