"""Tests and times gacc on this machine's GPUs, with no network, and writes one JSON report.

The kernel parts need only torch, Triton and pytest. A part whose packages are missing is reported as skipped.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
LAUNCHER = ("hydra", "pydantic", "rich", "safetensors", "tokenizers", "hypothesis")
KERNEL_TESTS = [
    f"tests/ops/{name}.py"
    for name in (
        "kernels/test_passes",
        "test_backends",
        "test_direct",
        "test_fused",
        "test_llama_layers",
        "test_dropout",
    )
]
TRAINING_TESTS = [
    f"tests/launcher/{name}.py"
    for name in (
        "commands/test_on_gpu",
        *("training/test_parity", "training/test_precision", "training/test_cuda", "training/test_muon"),
        *("training/test_torch_optimizer", "training/test_callbacks"),
        *("strategies/test_scaler", "checkpoint/test_resume", "model/test_dropout", "strategies/test_batch_loss"),
        *("engine/test_stages", "engine/test_all_gather", "pipeline/test_pipeline", "checkpoint/test_staging"),
    )
] + ["tests/recipes/common/test_attention.py", "tests/recipes/sft/test_precision.py", "tests/recipes/test_dropout.py"]


def tests(files: list[str], workers: int, only: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-m", "not slow", "-k", only, *files]
        parallel = ["-n", str(workers)] if find_spec("xdist") and workers > 1 else []
        done = subprocess.run([*command, *parallel, f"--junitxml={report}"], cwd=ROOT, stdout=sys.stderr)
        cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {
        "ok": done.returncode == 0,
        "passed": len(cases) - len(failed) - skipped,
        "failed": failed,
        "skipped": skipped,
    }


def part(needs: tuple[str, ...], work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if missing := [name for name in needs if find_spec(name) is None]:
        return {"ok": True, "skipped": f"needs {', '.join(missing)}"}
    started = time.monotonic()
    try:
        result = {"ok": True} | work()
    except Exception:
        result = {"ok": False, "error": traceback.format_exc()}
    return result | {"wall_seconds": round(time.monotonic() - started, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="on the CPU, at sizes that only show that the code runs")
    options = parser.parse_args()
    os.environ["GACC_TEST_DEVICE"] = "cpu" if options.tiny else "cuda"
    if options.tiny:
        os.environ["TRITON_INTERPRET"] = "1"

    import torch
    import triton

    from benchmarks import kernels

    if not options.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs the same steps on the CPU")
    device = torch.device("cpu") if options.tiny else torch.device("cuda", 0)
    workers = 1 if options.tiny else min(os.cpu_count() or 1, 12)

    def bert_large() -> dict[str, Any]:
        from benchmarks.bert_large import measure

        if not options.tiny:
            torch.cuda.empty_cache()
        return measure(device, options.tiny)

    parts = {
        "training_tests": (LAUNCHER, lambda: tests(TRAINING_TESTS, workers, "five_and" if options.tiny else "")),
        "kernel_tests": ((), lambda: tests(KERNEL_TESTS, workers, "start_up" if options.tiny else "")),
        "kernel_times": ((), lambda: kernels.measure(device, options.tiny)),
        "bert_large": ((*LAUNCHER, "transformers"), bert_large),
    }
    machine = "cpu" if options.tiny else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    report: dict[str, Any] = {"device": machine, "torch": torch.__version__, "triton": triton.__version__}
    for name, (needs, work) in parts.items():
        report[name] = part(needs, work)
        options.out.write_text(json.dumps(report, indent=2) + "\n")  # After each part, in case time runs out.
    failed = [name for name in parts if not report[name]["ok"]]
    print(f"Wrote {options.out}: " + (f"{', '.join(failed)} failed" if failed else "nothing failed"))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
