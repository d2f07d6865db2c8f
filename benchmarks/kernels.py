"""Each Triton kernel beside a plain copy and beside torch's own. Needs only torch and Triton."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from gacc.ops import backends
from gacc.ops.optimizers import Lamb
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
    return [
        {"kernel": name, "bytes": moved * sum(lengths), "seconds": seconds(ours, device),
         "torch_seconds": theirs and seconds(theirs, device)}
        for name, moved, ours, theirs in cases
    ]  # fmt: skip


def measure(device: torch.device, tiny: bool) -> dict[str, Any]:
    lengths = [5000, 64] if tiny else bert_lengths(24, 1024, 30522)
    copy = copy_bandwidth(device, sum(lengths))
    rows = optimizer_passes(device, lengths)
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
