"""The work that one GPU of eight does in an update, counted with no GPU, beside `transformers` and the least possible.

`--only` takes the names of models, `gacc` to leave the peer out, and `ops` or `lines` to break the counts down.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.work import least, updates
from benchmarks.work.ledger import Ledger, Work
from benchmarks.work.models import MODELS, RANKS

BREAKDOWNS = {"ops": lambda op, line: op, "lines": lambda op, line: f"{op}, {line}"}


def _cells(work: Work) -> list[str]:
    launches = f"{work.launches:,}" if work.launches else "-"
    return [f"{work.flops / 1e12:.3f}", f"{work.bytes / 1e9:.2f}", launches, str(work.syncs)]


def main(options: argparse.Namespace) -> None:
    asked = options.only or ()
    rows = []
    for name in [name for name in MODELS if name in asked] or MODELS:
        model = MODELS[name].tiny() if options.tiny else MODELS[name]
        ledgers: dict[str, Ledger] = {}
        with tempfile.TemporaryDirectory() as folder:
            ledgers["gacc"], batches = updates.of_gacc(model, Path(folder))
        if "gacc" not in asked:
            ledgers["transformers"] = updates.of_peer(model, batches)
        bound = least.of(model, batches)
        for trainer, work in ({key: ledger.total() for key, ledger in ledgers.items()} | {"the least": bound}).items():
            flops, *rest = _cells(work)
            over = "" if work is bound else f"{work.flops / bound.flops - 1:+.2%}"
            rows.append((name if trainer == "gacc" else "", trainer, flops, over, *rest, f"{work.wire / 1e6:,.0f}"))
        for kind in (kind for kind in BREAKDOWNS if kind in asked):
            for trainer, ledger in ledgers.items():
                parts = [(key, *_cells(work)) for key, work in ledger.by(BREAKDOWNS[kind]).items()]
                tables.table(f"{name}, {trainer}", ("op", "TFLOP", "GB moved", "launches", "host syncs"), parts)
    header = ("model", "trainer", "matrix TFLOP", "over the least", "GB moved", "launches", "host syncs", "MB sent")
    tables.table(f"The work of one of {RANKS} ranks in an update, in bf16", header, rows)
