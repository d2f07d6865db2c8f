"""The peak host memory of the `gacc` command as it starts, resumes and exports a Llama of about 250M parameters.

`--only` takes any of llama, hf, sgd, adamw, tied and untied.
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
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks import tables

CHOICES = (("llama", "hf"), ("sgd", "adamw"), ("tied", "untied"))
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
        hidden, keys = self.hidden, self.hidden // self.heads * self.kv_heads
        block = {
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
            **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
            **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
            **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (self.ffn, hidden)),
            "mlp.down_proj": (hidden, self.ffn),
        }
        return {
            "model.embed_tokens.weight": (self.vocabulary, hidden),
            **{f"model.layers.{n}.{name}.weight": shape for n in range(self.layers) for name, shape in block.items()},
            "model.norm.weight": (hidden,),
            **({} if tied else {"lm_head.weight": (self.vocabulary, hidden)}),
        }

    def write(self, folder: Path, tied: bool) -> None:
        """Writes random bf16 weights in shards, with their index, `config.json` and a tokenizer."""
        folder.mkdir()
        torch.manual_seed(0)
        shapes = self.shapes(tied)
        files = [f"model-{number:05d}-of-{SHARDS:05d}.safetensors" for number in range(1, SHARDS + 1)]
        places = {name: files[index * SHARDS // len(shapes)] for index, name in enumerate(shapes)}
        for file in files:
            own = {name: shape for name, shape in shapes.items() if places[name] == file}
            values = {name: 0.02 * torch.randn(shape) + (len(shape) == 1) for name, shape in own.items()}
            save_file({name: x.bfloat16() for name, x in values.items()}, folder / file, {"format": "pt"})
        tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(WORDS[:3])
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {
            "model.safetensors.index": {"metadata": {}, "weight_map": places},
            "tokenizer_config": {
                "tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "<unk>", "bos_token": "<s>",
                "eos_token": "</s>",
            },
            "config": {
                "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16",
                "num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.ffn,
                "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "vocab_size": self.vocabulary,
                "max_position_embeddings": 2048, "tie_word_embeddings": tied, "bos_token_id": 1, "eos_token_id": 2,
            },
        }  # fmt: skip
        for name, content in settings.items():
            (folder / f"{name}.json").write_text(json.dumps(content))


BIG = Llama(20, 1024, 16, 4, 2560, 32_000)
SMALL = Llama(2, 256, 4, 2, 640, 4_000)
TINY = Llama(2, 16, 2, 1, 32, len(WORDS))


def gacc(folder: Path, *words: str) -> tuple[str, Tensor]:
    """Runs the command. Returns its output, and the peak bytes of any process and of those that do the work."""
    command = [sys.executable, "-c", _LARGEST, sys.executable, "-c", _WORKING, *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"gacc {' '.join(words)} failed:\n{done.stderr[-3000:]}")
    *lines, working, largest = done.stdout.splitlines()
    return "\n".join(lines), torch.tensor([int(largest), int(working)]) * (1 if sys.platform == "darwin" else 1024)


def keys(model: str, recipe: str, optimizer: str, ranks: int) -> list[str]:
    return [
        f"+recipe={recipe}", f"model.pretrained={model}", f"optimizer={optimizer}", "device=cpu", "sharding.stage=3",
        f"launch.nproc={ranks}", f"batch.size={ranks}", f"data.seq_len={SEQ_LEN}", "data.path=train.txt",
        "data.eval_path=eval.txt", "data.cache_dir=cache", "train.steps=2",
    ]  # fmt: skip


def peaks(folder: Path, line: list[str]) -> list[Tensor]:
    """The peaks of a first start, a resume and an export. Each training ends with its save and its evaluation."""
    commands = (["train", *line, "run.dir=run"], ["train", "run.dir=run", "train.steps=4"], ["export", "run", "out"])
    found = [gacc(folder, *command)[1] for command in commands]
    for made in ("run", "out"):
        shutil.rmtree(folder / made)
    return found


def measure(folder: Path, model: Llama, ranks: int, recipe: str, optimizer: str, tying: str) -> list[str]:
    """One row of the table."""
    line = keys(f"big-{tying}", recipe, optimizer, ranks)
    empty = peaks(folder, keys(f"tiny-{tying}", recipe, optimizer, ranks))
    start, resume, export = (peak - base for peak, base in zip(peaks(folder, line), empty, strict=True))
    planned = max(json.loads(gacc(folder, "plan", *line, "--json")[0])["host_bytes_per_node"].values()) / ranks
    whole = 4 * sum(map(math.prod, model.shapes(tying == "tied").values()))
    name, unit = ("the fp32 model", whole) if optimizer == "sgd" else ("a rank's share", 4 * whole / ranks)
    shares = ["{:.2f} ({:.2f})".format(*pair) for pair in (start / unit, resume / unit, export / whole)]
    case = f"{recipe}, {tying}, {optimizer} on {ranks} ranks"
    return [case, f"{name}, {unit / 1e6:.0f} MB", f"{planned / unit:.2f}", *shares]


def main(options: argparse.Namespace) -> None:
    model, only = SMALL if options.tiny else BIG, options.only or ()
    chosen = [[name for name in names if name in only] or names for names in CHOICES]
    cases = [case for case in itertools.product(*chosen) if case[1:] != ("adamw", "untied") or "untied" in only]
    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), random.Random(0)
        for split, lines in (("train", 64), ("eval", 8)):
            text = "".join(" ".join(draw.choices(WORDS[3:], k=SEQ_LEN)) + "\n" for _ in range(lines))
            (folder / f"{split}.txt").write_text(text)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for tying, (size, each) in itertools.product(chosen[2], {"big": model, "tiny": TINY}.items()):
                pool.submit(each.write, folder / f"{size}-{tying}", tying == "tied").result()
        rows = [measure(folder, model, 2 if options.tiny else RANKS[case[1]], *case) for case in cases]
    header = ("run", "as a share of", "gacc plan", "first start", "resume", "export, of the fp32 model")
    title = "Peak resident memory at stage 3, above a tiny model's: of the largest process (of the working ones alone)"
    tables.table(title, header, rows)
