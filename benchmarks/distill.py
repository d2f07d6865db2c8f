"""The memory that distillation's loss takes with a vocabulary of 128,256, as a micro-batch grows."""

import argparse

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchmarks import footprint, tables
from gacc.ops import fused
from gacc.ops.divergence import Divergence

VOCABULARY = 128_256
WIDTHS = 256, 512
"""Those of the student and of the teacher."""


def _peak(tokens: int, vocabulary: int, mode: fused.Mode) -> str:
    """The most MB of tensors that one forward and backward adds to both heads and their hidden states."""
    student, teacher = (
        fused.Projection(torch.randn(tokens, width, requires_grad=True), nn.Linear(width, vocabulary, bias=False))
        for width in WIDTHS
    )
    teacher.decoder.requires_grad_(False)
    labels = torch.randint(vocabulary, (tokens,))
    with fused.using(mode), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fused.linear_divergence(student, teacher, labels, Divergence(2.0, hard_weight=0.5)).backward()
    return tables.megabytes(footprint.peak_bytes(profiler))


def main(options: argparse.Namespace) -> None:
    vocabulary = 512 if options.tiny else VOCABULARY
    rows = []
    for tokens in (2048,) if options.tiny else (512, 1024, 4096, 16_384):
        whole = _peak(tokens, vocabulary, "plain") if tokens <= 1024 else ""
        rows.append((f"{tokens:,}", _peak(tokens, vocabulary, "reference"), whole))
    tables.table(f"Distillation's loss over {vocabulary:,} classes", ("tokens", "MB in chunks", "MB whole"), rows)
