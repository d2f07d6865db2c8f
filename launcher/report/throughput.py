"""How fast a run goes, and how much memory it has taken."""

import resource
import sys

import torch

from gacc.launcher.report.gpus import peak_tflops


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    tflops = peak_tflops(torch.cuda.get_device_name(device))
    return None if tflops is None else 1e12 * tflops


def peak_memory(device: torch.device) -> int:
    """The most bytes so far: of tensors on a GPU, and resident on a CPU."""
    if device.type == "cuda":
        return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def speed(tokens: int, seconds: float, flops_per_token: float | None, peak: float | None) -> dict[str, float]:
    """The throughput fields of a row. `peak` is the FLOPs a second of all the ranks together."""
    if not tokens:
        return {}
    fields = {"tokens": tokens, "tokens_per_second": tokens / seconds}
    if flops_per_token and peak:
        fields["mfu"] = flops_per_token * tokens / seconds / peak
    return fields
