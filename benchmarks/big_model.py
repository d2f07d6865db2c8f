"""The peak host memory of the `gacc` command as it starts, resumes and exports a Llama of about 250M parameters.

`--only` takes any of wide, deep, llama, hf, sgd, adamw, tied and untied. The deep model has many blocks that are small
enough for the C heap, which fragments unless their buffers are reused. Unless it is named, it has only the first row.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks import tables

RANKS = {"sgd": 8, "adamw": 4}
SHARDS = 4
SEQ_LEN = 16
WORDS = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(253))]

# A process begins with its parent's peak, so a small one stands between this one and the command.
_LARGEST = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
# With a tiny model the largest process is the launcher as it exits, which would hide some of a rank's growth.
_WORKING = """
import resource, sys
from gacc.launcher.commands.main import main
status = main()
print(resource.getrusage(resource.RUSAGE_CHILDREN if sys.argv[1] == "train" else resource.RUSAGE_SELF).ru_maxrss)
sys.exit(status)
"""


@dataclass(frozen=True)
class Llama:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int

    def shapes(self, tied: bool) -> dict[str, tuple[int, ...]]:
        hidden = self.hidden
        keys = self.hidden // self.heads * self.kv_heads
        block = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "mlp.gate_proj": (self.ffn, hidden),
            "mlp.up_proj": (self.ffn, hidden),
            "mlp.down_proj": (hidden, self.ffn),
        }
        shapes = {"model.embed_tokens.weight": (self.vocabulary, hidden)}
        for layer in range(self.layers):
            for name, shape in block.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = shape
        shapes["model.norm.weight"] = (hidden,)
        if not tied:
            shapes["lm_head.weight"] = (self.vocabulary, hidden)
        return shapes

    def write(self, folder: Path, tied: bool) -> None:
        """Writes random bf16 weights in shards, with their index, `config.json` and a tokenizer."""
        folder.mkdir()
        _write_weights(folder, self.shapes(tied))
        _write_tokenizer(folder)
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 2048,
            "tie_word_embeddings": tied,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        (folder / "config.json").write_text(json.dumps(config))


def _random_weight(shape: tuple[int, ...]) -> Tensor:
    is_norm = len(shape) == 1
    mean = 1.0 if is_norm else 0.0
    return (0.02 * torch.randn(shape) + mean).bfloat16()


def _write_weights(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    torch.manual_seed(0)
    files = [f"model-{number:05d}-of-{SHARDS:05d}.safetensors" for number in range(1, SHARDS + 1)]
    file_of = {name: files[index * SHARDS // len(shapes)] for index, name in enumerate(shapes)}
    for file in files:
        weights = {name: _random_weight(shape) for name, shape in shapes.items() if file_of[name] == file}
        save_file(weights, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))


def _write_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_texts(folder: Path) -> None:
    draw = random.Random(0)
    for split, count in {"train": 64, "eval": 8}.items():
        lines = [" ".join(draw.choices(WORDS[3:], k=SEQ_LEN)) for _ in range(count)]
        (folder / f"{split}.txt").write_text("\n".join(lines) + "\n")


BIG = Llama(layers=20, hidden=1024, heads=16, kv_heads=4, ffn=2560, vocabulary=32_000)
DEEP = Llama(layers=36, hidden=768, heads=12, kv_heads=12, ffn=2048, vocabulary=32_000)
SHAPES = {"wide": BIG, "deep": DEEP}
SMALL = Llama(layers=2, hidden=256, heads=4, kv_heads=2, ffn=640, vocabulary=4_000)
TINY = Llama(layers=2, hidden=16, heads=2, kv_heads=1, ffn=32, vocabulary=len(WORDS))


def gacc(folder: Path, *words: str) -> tuple[str, Tensor]:
    """Runs the command. Returns its output, and the peak bytes of any process and of those that do the work."""
    command = [sys.executable, "-c", _LARGEST, sys.executable, "-c", _WORKING, *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"gacc {' '.join(words)} failed:\n{done.stderr[-3000:]}")
    *lines, working, largest = done.stdout.splitlines()
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return "\n".join(lines), unit_bytes * torch.tensor([int(largest), int(working)])


def keys(model: str, recipe: str, optimizer: str, ranks: int) -> list[str]:
    return [
        f"+recipe={recipe}",
        f"model.pretrained={model}",
        f"optimizer={optimizer}",
        "device=cpu",
        "sharding.stage=3",
        f"launch.nproc={ranks}",
        f"batch.size={ranks}",
        f"data.seq_len={SEQ_LEN}",
        "data.path=train.txt",
        "data.eval_path=eval.txt",
        "data.cache_dir=cache",
        "train.steps=2",
    ]


def peaks(folder: Path, line: list[str]) -> list[Tensor]:
    """The peaks of a first start, a resume and an export. Each training ends with its save and its evaluation."""
    commands = (["train", *line, "run.dir=run"], ["train", "run.dir=run", "train.steps=4"], ["export", "run", "out"])
    found = [gacc(folder, *command)[1] for command in commands]
    for made in ("run", "out"):
        shutil.rmtree(folder / made)
    return found


def measure(folder: Path, shape: str, model: Llama, ranks: int, recipe: str, optimizer: str, tying: str) -> list[str]:
    """One row of the table."""
    line = keys(f"{shape}-{tying}", recipe, optimizer, ranks)
    empty = peaks(folder, keys(f"tiny-{tying}", recipe, optimizer, ranks))
    full = peaks(folder, line)
    start, resume, export = (peak - base for peak, base in zip(full, empty, strict=True))
    printed_plan, _ = gacc(folder, "plan", *line, "--json")
    planned = max(json.loads(printed_plan)["host_bytes_per_node"].values()) / ranks

    model_bytes = 4 * sum(map(math.prod, model.shapes(tying == "tied").values()))
    if optimizer == "sgd":
        unit_name = "the fp32 model"
        unit = model_bytes
    else:
        unit_name = "a rank's share"
        unit = 4 * model_bytes / ranks  # The weights, the gradients and two moments.
    shares = start / unit, resume / unit, export / model_bytes
    return [
        f"{shape}, {recipe}, {tying}, {optimizer} on {ranks} ranks",
        f"{unit_name}, {tables.megabytes(unit)} MB",
        f"{planned / unit:.2f}",
        *(f"{largest:.2f} ({working:.2f})" for largest, working in shares),
    ]


def _chosen(names: tuple[str, ...], only: Sequence[str]) -> Sequence[str]:
    """Those that `--only` names, or all of them if it names none."""
    named = [name for name in names if name in only]
    return named if named else names


def _cases(only: Sequence[str]) -> list[tuple[str, str, str, str]]:
    """The shape, recipe, optimizer and tying of each row."""
    choices = tuple(SHAPES), ("llama", "hf"), ("sgd", "adamw"), ("tied", "untied")
    cases = []
    for shape, recipe, optimizer, tying in itertools.product(*(_chosen(names, only) for names in choices)):
        if (optimizer, tying) == ("adamw", "untied") and "untied" not in only:
            continue
        if shape == "deep" and "deep" not in only and (recipe, optimizer, tying) != ("llama", "sgd", "tied"):
            continue
        cases.append((shape, recipe, optimizer, tying))
    return cases


def main(options: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        folder = Path(name)
        write_texts(folder)
        for shape, recipe, optimizer, tying in _cases(options.only or ()):
            model = SMALL if options.tiny else SHAPES[shape]
            for path, each in {folder / f"{shape}-{tying}": model, folder / f"tiny-{tying}": TINY}.items():
                if not path.exists():
                    pool.submit(each.write, path, tying == "tied").result()
            ranks = 2 if options.tiny else RANKS[optimizer]
            rows.append(measure(folder, shape, model, ranks, recipe, optimizer, tying))
    header = ("run", "as a share of", "gacc plan", "first start", "resume", "export, of the fp32 model")
    title = "Peak resident memory at stage 3, above a tiny model's: of the largest process (of the working ones alone)"
    tables.table(title, header, rows)
