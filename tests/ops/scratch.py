"""Shards of random numbers."""

import os

import torch

from gacc.ops import backends
from gacc.ops.shard import Piece, Rule, Shard

DEVICE = torch.device(os.environ.get("GACC_TEST_DEVICE", "cpu"))


def shard(backend, optimizer, lengths, grad=torch.float32, weight=torch.float32):
    generator = torch.Generator().manual_seed(0)
    pieces = []
    for index, length in enumerate(lengths):
        g, master = (torch.randn(length, generator=generator).to(DEVICE) for _ in range(2))
        working = None if weight == torch.float32 else master.to(weight)
        pieces.append(Piece(f"t{index}", 0, g.to(grad), master, working))
    rules = {piece.name: Rule(index % 2 == 0, 1 / (index + 1)) for index, piece in enumerate(pieces)}
    return Shard(pieces, rules, optimizer.moments, backends.load(backend), DEVICE)


def state(shard):
    return [[piece.master, *piece.moments.values()] for piece in shard.pieces]
