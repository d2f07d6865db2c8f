"""Each Triton kernel beside a plain copy and beside torch's own. Needs only torch and Triton."""

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from gacc.ops import backends
from gacc.ops.dropout import Mask, keys
from gacc.ops.kernels import cross_entropy, dropout, rms_norm, rotary, swiglu
from gacc.ops.kernels.add_norm import AddNorm
from gacc.ops.layout import round_up
from gacc.ops.optimizers import Lamb
from gacc.ops.rotary import plain as plain_rotary
from gacc.ops.shard import Piece, Rule, Shard, Update


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 20) -> float:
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


def copy_bandwidth(device: torch.device, elements: int) -> float:
    source = torch.randn(elements, device=device)
    target = torch.empty_like(source)
    return 8 * elements / seconds(lambda: target.copy_(source), device)


def optimizer_passes(device: torch.device, lengths: list[int]) -> list[dict[str, Any]]:
    """fp32 gradients, masters and moments, and bf16 working weights."""
    pieces = []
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

    def then_cast(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
        return lambda: (optimizer.step(), torch._foreach_copy_(weights, masters))

    cases = [
        ("norm", 4, lambda: passes.grad_norms(1.0), lambda: torch._foreach_norm(grads)),
        ("AdamW", 30, lambda: passes.adamw(adam, update.used), then_cast(adamw)),
        ("LAMB moments", 24, lambda: passes.lamb_moments(adam, update.used, True), None),
        ("LAMB apply", 18, lambda: passes.lamb_apply(adam, update.used, ratios), None),
        ("SGD", 14, lambda: passes.sgd(update, 0.0, 0.0), then_cast(sgd)),
    ]
    return _timed(device, [(name, moved * sum(lengths), *both) for name, moved, *both in cases])


def layer_passes(device: torch.device, rows: int, width: int, vocabulary: int) -> list[dict[str, Any]]:
    """In bf16. The calls are made as autograd makes them, without its own time."""

    def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(*shape, device=device, dtype=dtype)

    branch, residual, slope = (randn(rows, width) for _ in range(3))
    weight, bias = (randn(width, dtype=torch.float32) for _ in range(2))
    ctx: Any = SimpleNamespace(needs_input_grad=[True] * 4, set_materialize_grads=lambda _: None)
    ctx.save_for_backward = lambda *tensors: setattr(ctx, "saved_tensors", tensors)
    low, aten = (weight.bfloat16(), bias.bfloat16()), torch.ops.aten
    _, mean, scale = aten.native_layer_norm(branch, [width], *low, 1e-5)

    mask = Mask(*(keys(torch.tensor(length, device=device), length) for length in (rows, width)), 0.1)
    logits = randn(max(rows // 16, 1), round_up(vocabulary))[:, :vocabulary]
    labels, one = torch.randint(vocabulary, (len(logits),), device=device), torch.ones((), device=device)
    log_sums, _ = cross_entropy.score(logits, labels)
    leaf = logits.contiguous().requires_grad_()
    loss = F.cross_entropy(leaf.float(), labels, reduction="sum")
    return _timed(device, [
        ("add and norm, forward", 8 * branch.numel(),
         lambda: AddNorm.forward(ctx, branch, residual, weight, bias, 1e-5, None),
         lambda: F.layer_norm(branch + residual, [width], *low)),
        ("add and norm, backward", 6 * branch.numel(), lambda: AddNorm.backward(ctx, None, slope),
         lambda: aten.native_layer_norm_backward(slope, branch, [width], mean, scale, *low, [True] * 3)),
        ("dropout, either direction", 4 * branch.numel(), lambda: dropout.run(branch, mask, None),
         lambda: F.dropout(branch, 0.1)),
        ("cross-entropy, forward", 2 * logits.numel(), lambda: cross_entropy.score(logits, labels),
         lambda: F.cross_entropy(leaf.detach().float(), labels, reduction="sum")),
        ("cross-entropy, backward", 4 * logits.numel(),
         lambda: cross_entropy.differentiate(logits, labels, log_sums, one),
         lambda: torch.autograd.grad(loss, leaf, retain_graph=True)),
    ])  # fmt: skip


def llama_passes(
    device: torch.device, rows: int, heads: int, kv_heads: int, head_dim: int, ffn: int
) -> list[dict[str, Any]]:
    """In bf16. The rotary kernel's backward is its forward, turning the other way."""

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=device, dtype=torch.bfloat16)

    def backward_of(out: torch.Tensor, leaves: list[torch.Tensor], slope: torch.Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(out, leaves, slope, retain_graph=True)

    width = heads * head_dim
    branch, residual, slope = (randn(rows, width) for _ in range(3))
    gate, up, wide_slope = (randn(rows, ffn) for _ in range(3))
    query, key = randn(1, rows, heads, head_dim), randn(1, rows, kv_heads, head_dim)
    cos, sin = torch.randn(2, rows, head_dim // 2, device=device)
    low = randn(width)
    weight = low.float()
    total, _, scales = rms_norm.forward(branch, residual, weight, 1e-5)
    x, w, g, u = (tensor.detach().requires_grad_() for tensor in (total, low, gate, up))
    return _timed(device, [
        ("add and RMSNorm, forward", 8 * branch.numel(), lambda: rms_norm.forward(branch, residual, weight, 1e-5),
         lambda: F.rms_norm(branch + residual, [width], low, 1e-5)),
        ("add and RMSNorm, backward", 6 * branch.numel(), lambda: rms_norm.backward(slope, None, total, weight, scales),
         backward_of(F.rms_norm(x, [width], w, 1e-5), [x, w], slope)),
        ("rotary, either direction", 4 * (query.numel() + key.numel()) + 8 * cos.numel(),
         lambda: rotary.turn(query, key, cos, sin, 1),
         lambda: (plain_rotary(query, cos, sin), plain_rotary(key, cos, sin))),
        ("SwiGLU, forward", 6 * gate.numel(), lambda: swiglu.forward(gate, up), lambda: F.silu(gate) * up),
        ("SwiGLU, backward", 10 * gate.numel(), lambda: swiglu.backward(wide_slope, gate, up),
         backward_of(F.silu(g) * u, [g, u], wide_slope)),
    ])  # fmt: skip


def _timed(device: torch.device, cases: list[tuple[str, int, Any, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "kernel": name,
            "bytes": moved,
            "seconds": seconds(ours, device),
            "torch_seconds": theirs and seconds(theirs, device),
        }
        for name, moved, ours, theirs in cases
    ]


def measure(device: torch.device, tiny: bool) -> dict[str, Any]:
    lengths = [5000, 64] if tiny else bert_lengths(24, 1024, 30522)
    copy = copy_bandwidth(device, sum(lengths))
    rows = optimizer_passes(device, lengths) + layer_passes(device, *((16, 32, 50) if tiny else (65536, 1024, 30522)))
    rows += llama_passes(device, *((16, 4, 2, 8, 48) if tiny else (16384, 32, 8, 128, 14336)))
    for row in rows:
        row["share_of_copy"] = row["bytes"] / row["seconds"] / copy
    return {"parameters": sum(lengths), "copy_bytes_per_second": copy, "kernels": rows}


def main(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("\nKernels: not timed, since there is no GPU")
        return
    report = measure(torch.device("cuda", 0), options.tiny)
    print(
        f"\nKernels on {torch.cuda.get_device_name()}; a copy moves {report['copy_bytes_per_second'] / 1e9:.0f} GB/s\n"
    )
    print("| kernel | ms | share of copy bandwidth | torch's own, ms |\n|---|---|---|---|")
    for row in report["kernels"]:
        theirs = f"{row['torch_seconds'] * 1e3:.3f}" if row["torch_seconds"] else ""
        print(f"| {row['kernel']} | {row['seconds'] * 1e3:.3f} | {row['share_of_copy']:.0%} | {theirs} |")
