"""The worker for measurements. Its argument is `tiny` or `full`."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from benchmarks.gpu_check.report import Result
from benchmarks.gpu_check.worker import connect, failure, serve

Measure = Callable[[dict[str, Result]], dict[str, Any]]
"""Returns its figures, given the part's results so far. It may add a `reason`, which makes it a failure."""


@functools.cache
def measurements(part: str) -> dict[str, Measure]:
    import torch

    tiny = sys.argv[2] == "tiny"
    device = torch.device("cpu") if tiny else torch.device("cuda", 0)
    if part == "kernel_times":
        from benchmarks import kernels

        return {name: lambda _, name=name: kernels.measure(name, device, tiny) for name in kernels.FAMILIES}
    from benchmarks.gpu_check import updates

    return updates.measurements(part, tiny)


def run(part: str, name: str, earlier: dict[str, Result]) -> Result:
    try:
        figures = measurements(part)[name](earlier)
    except Exception as error:
        return failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    return {"outcome": "failed" if "reason" in figures else "passed", **figures}


if __name__ == "__main__":
    serve(connect(), lambda part: list(measurements(part)), run)
