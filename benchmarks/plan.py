"""`gacc plan` beside what real ranks hold and send, and what it costs for 1,024 ranks."""

import argparse
import itertools
import pickle
import tempfile
from pathlib import Path

import torch.multiprocessing

from benchmarks import command, footprint, tables
from gacc.launcher.cluster.join import join, leave
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.schema import Config
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict

RECIPES = {
    "bert": "+recipe=bert model=bert_mini data.seq_len=64 batch.size=16 accumulation.micro_batch=4 bucket.size_mb=2",
    "gpt": "+recipe=gpt batch.size=16 accumulation.micro_batch=4 bucket.size_mb=0.5",
}
HIERARCHY = "groups.hierarchical=true sharding.group_size=2"
CASES = {
    2: [
        *(f"sharding.stage={zero_stage}" for zero_stage in range(4)),
        "pipeline.stages=2",
        "precision=bf16 bucket.reduce_dtype=bf16",
        "precision=bf16 sharding.stage=3",
        "activation_checkpointing=true sharding.stage=2",
    ],
    4: [
        f"{HIERARCHY} sharding.stage=0",
        f"{HIERARCHY} sharding.stage=3",
        "pipeline.stages=2 pipeline.schedule=gpipe sharding.stage=2",
    ],
}
CLUSTER = "data.vocab_size={} data.tokenizer=null data.seq_len={} batch.size={} slurm.nodes=128 slurm.gpus_per_node=8"
LARGE = {
    "BERT-large": "+recipe=bert_large_phase1 " + CLUSTER.format(30522, 128, 65536),
    "GPT-2 xl": "+recipe=gpt2_124m model=gpt2_xl " + CLUSTER.format(50257, 1024, 8192),
}


def _rank(rank: int, ranks: int, folder: Path, configs: list[Config]) -> None:
    world = join(Placement(rank, ranks, rank, ranks, folder / "store"), configs[0])
    figures = footprint.measure(configs[0], world, configs)
    if rank == 0:
        (folder / "figures").write_bytes(pickle.dumps(figures))
    leave(world)


def _pair(planned: int, measured: int) -> tuple[str, ...]:
    return tables.megabytes(planned, 2), tables.megabytes(measured, 2), f"{planned / measured - 1:+.1%}"


def _compare(ranks: int, cases: list[tuple[str, str]]) -> list[tuple[object, ...]]:
    configs = []
    for name, case in cases:
        composer = Composer([], None)
        line = f"{RECIPES[name]} device=cpu ops.backend=torch launch.nproc={ranks} {case}"
        configs.append(composer.validate(composer.compose(line.split())))
    plans = [predict(config, assume(config), read_data=True) for config in configs]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, Path(folder), configs), ranks)
        figures = pickle.loads(Path(folder, "figures").read_bytes())
    rows = []
    for (name, case), plan, (peak, sent) in zip(cases, plans, figures, strict=True):
        planned = plan.stages[plan.zero_stage]
        rows.append((name, ranks, f"`{case}`", *_pair(planned.memory.total, peak), *_pair(planned.wire, sent)))
    return rows


def _cost(line: str) -> tuple[str, str]:
    seconds, peak = command.seconds_and_peak_bytes("plan", *line.split())
    return f"{seconds:.1f}", tables.megabytes(peak)


def main(options: argparse.Namespace) -> None:
    large = {"a tiny GPT": "+recipe=gpt launch.nproc=1024"} if options.tiny else LARGE
    costs = [(name, *_cost(line)) for name, line in large.items()]
    tables.table("gacc plan for 1,024 ranks", ("model", "seconds", "peak resident MB"), costs)
    if options.tiny:
        rows = _compare(2, [("gpt", "sharding.stage=2")])
    else:
        rows = []
        for ranks, cases in CASES.items():
            rows += _compare(ranks, list(itertools.product(RECIPES, cases)))
    header = ("recipe", "ranks", "settings", "planned MB", "peak MB", "error", "planned MB", "sent MB", "error")
    tables.table("The plan beside measured tensor memory and traffic", header, rows)
