"""The time of a token in `gacc generate`, beside `generate` of `transformers` on the run's export, as the prompt grows.

Both run greedily in this process, uncompiled, and must write the same tokens. The forward of the prompt is timed apart.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import families, tables
from benchmarks.figures import Figures
from benchmarks.options import is_chosen
from gacc.launcher.commands import writing
from gacc.launcher.commands.main import main as run_command
from gacc.launcher.training.writer import Writer

NEW_TOKENS = 24
VOCABULARY = 49_152
CACHES = ("dynamic", "static")

Stamps = Callable[[], tuple[list[float], str]]
"""Writes a text. Returns the times of its start and of each token, and the text."""


def llama(size: families.Size, vocab_size: int) -> Any:
    """With the proportions of SmolLM2-135M."""
    import transformers

    heads = size.width // size.head_dim
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=size.width * 8 // 3,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 3, 1),
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


CASES = {
    "llama": (llama, families.Size(576, 30, 64), []),
    "lora": (llama, families.Size(576, 30, 64), ["lora.rank=16"]),
    "wide": (llama, families.Size(1536, 6), []),
    "qwen3_moe": (families.qwen3_moe, families.USUAL, []),
    "qwen3_5": (families.qwen3_5, families.USUAL, []),
}


def _gacc(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if run_command(list(map(str, words))):
            raise SystemExit(f"gacc {words[0]} failed")


def _trained(folder: Path, model: Any, keys: list[str]) -> tuple[Writer, Any]:
    """A run of one update on bytes, loaded by gacc, and its export, loaded by `transformers`."""
    model.config.max_position_embeddings = 8192
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained(folder / "model")
    recipe = "llama" if model.config.model_type == "llama" else "hf"
    keys = [f"+recipe={recipe}", f"model.pretrained={folder / 'model'}", "data.tokenizer=bytes", *keys]
    (folder / "a.txt").write_text("Some text to train on. " * 4)
    keys += [f"data.path={folder / 'a.txt'}", f"data.eval_path={folder / 'a.txt'}", "data.seq_len=16", "batch.size=2"]
    _gacc("train", *keys, "train.steps=1", "optimizer=sgd", f"run.dir={folder / 'run'}")
    _gacc("export", folder / "run", folder / "export")
    flags = [str(folder / "run"), "--max-new-tokens", str(NEW_TOKENS), "--device", "cpu"]
    writer, _ = writing.load(writing.parser("generate", "").parse_args(flags), "generate", None)
    return writer, type(model).from_pretrained(folder / "export")


def _ours(writer: Writer, prompt: str) -> tuple[list[float], str]:
    stamps = [time.perf_counter()]
    for written in writer.write([{"role": "user", "content": prompt}]):  # noqa: B007
        stamps.append(time.perf_counter())
    return stamps, written.text


def _theirs(model: Any, cache: str, prompt: str) -> tuple[list[float], str]:
    stamps = [time.perf_counter()]

    def stamp(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        stamps.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool)

    ids = torch.tensor([list(prompt.encode())])
    settings = {"do_sample": False, "cache_implementation": cache, "disable_compile": True}
    new = model.generate(ids, max_new_tokens=NEW_TOKENS, stopping_criteria=[stamp], **settings)[0, ids.size(1) :]
    return stamps, bytes(token for token in new.tolist() if token < 256).decode(errors="replace")


def _compare(writers: dict[str, Stamps], turns: int) -> tuple[dict[str, Figures], dict[str, Figures]]:
    """The times of a later token, and of the first. One turn warms up."""
    later = {name: Figures() for name in writers}
    first = {name: Figures() for name in writers}
    texts = set()
    for turn in range(turns + 1):
        for name in list(writers)[:: -1 if turn % 2 else 1]:
            stamps, text = writers[name]()
            texts.add(text)
            if turn:
                first[name].turns.append(stamps[1] - stamps[0])
                later[name].turns.append((stamps[-1] - stamps[1]) / (NEW_TOKENS - 1))
    if len(texts) > 1:
        raise SystemExit(f"The texts differ: {texts}")
    return later, first


def main(options: argparse.Namespace) -> None:
    header = "model", "prompt", "gacc", "transformers, and its faster cache", "speed of gacc", "on the prompt"
    for name, (make, size, keys) in CASES.items():
        if not is_chosen(name, options):
            continue
        rows = []
        torch.manual_seed(0)
        model = make(families.TINY, 256) if options.tiny else make(size, VOCABULARY)
        with torch.no_grad():  # Only bytes are written, so that the texts can be compared.
            model.get_output_embeddings().weight[256:] *= 0.1
        with tempfile.TemporaryDirectory() as folder:
            writer, exported = _trained(Path(folder), model, keys)
            for length in (16,) if options.tiny else (16, 2048):
                prompt = ("All work and no play. " * length)[:length]
                writers: dict[str, Stamps] = {"gacc": partial(_ours, writer, prompt)}
                writers |= {cache: partial(_theirs, exported, cache, prompt) for cache in CACHES}
                later, first = _compare(writers, options.turns)
                best = min(CACHES, key=lambda cache: later[cache].seconds)
                ours = later["gacc"]
                times = ours.timing(), f"{later[best].timing()}, {best}", ours.speed_over(later[best])
                rows.append((name, f"{length:,}", *times, first["gacc"].speed_over(first[best])))
        tables.table("ms for a token", header, rows)
