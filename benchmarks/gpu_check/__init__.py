"""`make gpu-check`: tests and timings on this machine's GPUs. docs/gpu-check.md is its manual."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
