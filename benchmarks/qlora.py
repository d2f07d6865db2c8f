"""The bits that each frozen weight of the blocks takes at a rank's peak, start-up included, in a Llama of about 250M.

`--only` takes any of llama and hf.
"""

import argparse
import math
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks import big_model, tables
from benchmarks.big_model import Llama
from benchmarks.options import is_chosen

SHALLOW = 2
"""The layers of the model that is subtracted. All else is the same, such as the embedding and the scratch memory."""
CASES = [("llama", 1, "nf4"), ("llama", 2, "nf4"), ("hf", 1, "nf4"), ("llama", 1, "null")]


def _matrix_weights(model: Llama) -> int:
    shapes = model.shapes(tied=True)
    return sum(math.prod(shape) for name, shape in shapes.items() if ".layers." in name and len(shape) == 2)


def _peak_bytes(folder: Path, name: str, recipe: str, ranks: int, quantize: str) -> int:
    """Over a start, two updates, a save and an evaluation. The adapters and activations are as small as can be."""
    keys = big_model.keys(name, recipe, "sgd", ranks)
    lora = ["lora.rank=1", f"lora.quantize={quantize}", "activation_checkpointing=true"]
    _, (largest, of_ranks) = big_model.gacc(folder, "train", *keys, *lora, "run.dir=run")
    shutil.rmtree(folder / "run")
    return int(largest if ranks == 1 else of_ranks)  # A lone rank is the launcher itself.


def main(options: argparse.Namespace) -> None:
    deep = replace(big_model.SMALL, layers=4) if options.tiny else big_model.BIG
    models = {"deep": deep, "shallow": replace(deep, layers=SHALLOW)}
    added_weights = _matrix_weights(deep) - _matrix_weights(models["shallow"])
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        big_model.write_texts(folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for depth, model in models.items():
                pool.submit(model.write, folder / depth, True).result()
        for recipe, ranks, quantize in CASES[:1] if options.tiny else CASES:
            if not is_chosen(recipe, options):
                continue
            full, shallow = (_peak_bytes(folder, depth, recipe, ranks, quantize) for depth in models)
            bits = 8 * ranks * (full - shallow) / added_weights
            rows.append((recipe, quantize, ranks, tables.megabytes(full), tables.megabytes(shallow), f"{bits:.2f}"))
    header = ("recipe", "lora.quantize", "ranks", "peak MB", f"with {SHALLOW} layers", "bits a weight, over all ranks")
    tables.table(f"Peak resident memory of a rank under LoRA, with {deep.layers} layers", header, rows)
