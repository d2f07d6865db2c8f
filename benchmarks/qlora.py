"""The bits that each frozen weight of the blocks takes at a rank's peak, start-up included, in a Llama of about 250M.

`--only` takes any of llama and hf.
"""

import argparse
import math
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import big_model, footprint, tables
from benchmarks.big_model import Llama
from benchmarks.options import is_chosen
from benchmarks.recipes import composed
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.training.step import Step

SHALLOW = 2
"""The layers of the model that is subtracted. All else is the same, such as the embedding and the scratch memory."""
CASES = [("llama", 1, "nf4"), ("llama", 2, "nf4"), ("hf", 1, "nf4"), ("llama", 1, "null")]


def _matrix_weights(model: Llama) -> int:
    shapes = model.shapes(tied=True)
    return sum(math.prod(shape) for name, shape in shapes.items() if ".layers." in name and len(shape) == 2)


def _keys(name: str, recipe: str, ranks: int, quantize: str) -> list[str]:
    """The adapters and the activations are as small as they can be."""
    lora = ["lora.rank=1", f"lora.quantize={quantize}", "activation_checkpointing=true"]
    return [*big_model.keys(name, recipe, "sgd", ranks), *lora]


def _resident_bytes(folder: Path, keys: list[str], ranks: int) -> int:
    """The `gacc` command's peak over a start, two updates, a save and an evaluation."""
    _, (largest, of_ranks) = big_model.gacc(folder, "train", *keys, "run.dir=run")
    shutil.rmtree(folder / "run")
    return int(largest if ranks == 1 else of_ranks)  # A lone rank is the launcher itself.


def _tensor_bytes(folder: Path, keys: list[str]) -> int:
    """The most bytes in tensors at once, over a start and an update on one rank. Call it in a new process."""
    os.chdir(folder)
    config = from_dict(composed(*keys))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job = build_job(config, World(torch.device("cpu")))
        Step(job).run(next(job.state.train.stream()), 0)
    return footprint.peak_bytes(profiler, mapped=folder.glob("*/*.safetensors"))


def _cells(peaks: Sequence[int], ranks: int, added_weights: int) -> tuple[str, str]:
    deep, shallow = peaks
    return tables.megabytes(deep), f"{8 * ranks * (deep - shallow) / added_weights:.2f}"


def main(options: argparse.Namespace) -> None:
    deep = replace(big_model.SMALL, layers=4) if options.tiny else big_model.BIG
    models = {"deep": deep, "shallow": replace(deep, layers=SHALLOW)}
    added_weights = _matrix_weights(deep) - _matrix_weights(models["shallow"])
    cases = CASES[:1] if options.tiny else [case for case in CASES if is_chosen(case[0], options)]
    rows = []
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, processes:
        folder = Path(name)
        big_model.write_texts(folder)
        for depth, model in models.items():
            processes.submit(model.write, folder / depth, True).result()
        for recipe, ranks, quantize in cases:
            lines = [_keys(depth, recipe, ranks, quantize) for depth in models]
            in_tensors = "", ""
            if ranks == 1:
                peaks = [processes.submit(_tensor_bytes, folder, keys).result() for keys in lines]
                in_tensors = _cells(peaks, ranks, added_weights)
            resident = _cells([_resident_bytes(folder, keys, ranks) for keys in lines], ranks, added_weights)
            rows.append((recipe, quantize, ranks, *in_tensors, *resident))
    header = ("recipe", "lora.quantize", "ranks", "MB of tensors", "bits a weight", "resident MB", "bits a weight")
    tables.table(f"A rank's peak under LoRA, with {deep.layers} layers", header, rows)
