"""`make gpu-check` on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("brisk_pythons")]

ROOT = Path(__file__).parents[2]


def run(*command):
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_gpu_check_runs_every_part_on_the_cpu(tmp_path):
    run("make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--tiny --out {tmp_path / 'report.json'}")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["kernel_tests"]["passed"] > 0
    assert report["training_tests"]["passed"] > 0
    timed = [row["kernel"].lower() for row in report["kernel_times"]["kernels"]]
    assert len(timed) == 15
    assert all(any(kernel in name for name in timed) for kernel in ("rmsnorm", "rotary", "swiglu"))
    assert report["bert_large"]["gacc"]["first_loss"] > 0
