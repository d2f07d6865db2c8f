"""The memory that distillation's loss takes with a vocabulary of 128,256, as a micro-batch grows."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

from benchmarks import tables
from benchmarks.process import peak_resident_bytes
from gacc.ops import fused
from gacc.ops.divergence import Divergence

VOCABULARY = 128_256
WIDTHS = 256, 512
"""Those of the student and of the teacher."""


def _peak_bytes(tokens: int, vocabulary: int, mode: fused.Mode) -> int:
    """What one forward and backward adds to a new process that has both heads and their hidden states."""
    student, teacher = (
        fused.Projection(torch.randn(tokens, width, requires_grad=True), nn.Linear(width, vocabulary, bias=False))
        for width in WIDTHS
    )
    teacher.decoder.requires_grad_(False)
    labels = torch.randint(vocabulary, (tokens,))
    before = peak_resident_bytes()
    with fused.using(mode):
        fused.linear_divergence(student, teacher, labels, Divergence(2.0, hard_weight=0.5)).backward()
    return peak_resident_bytes() - before


def _in_new_process(tokens: int, vocabulary: int, mode: fused.Mode) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return tables.megabytes(pool.submit(_peak_bytes, tokens, vocabulary, mode).result())


def main(options: argparse.Namespace) -> None:
    vocabulary = 512 if options.tiny else VOCABULARY
    rows = []
    for tokens in (2048,) if options.tiny else (512, 1024, 4096, 16_384):
        whole = _in_new_process(tokens, vocabulary, "plain") if tokens <= 1024 else ""
        rows.append((f"{tokens:,}", _in_new_process(tokens, vocabulary, "reference"), whole))
    tables.table(f"Distillation's loss over {vocabulary:,} classes", ("tokens", "MB in chunks", "MB whole"), rows)
