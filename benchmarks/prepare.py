"""Time and peak memory of tokenising one file, as it grows tenfold. Each figure is from a new process."""

import argparse
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.process import peak_resident_bytes
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.sources.demo import demo_text
from gacc.recipes.data.text.corpus import TextCorpus
from gacc.recipes.settings import Data

MB = 1_000_000


def write(path: Path, size: int) -> None:
    """Writes the demo text over and over, up to the end of the line that reaches `size` bytes."""
    text = demo_text()
    if path.suffix == ".jsonl":
        lines = text.splitlines()
        documents = [" ".join(lines[start : start + 20]) for start in range(0, len(lines), 20)]
        text = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    block = text.encode()
    with path.open("wb") as file:
        while size - file.tell() > len(block):
            file.write(block)
        left = size - file.tell()
        line_end = block.index(b"\n", left - 1) + 1
        file.write(block[:line_end])


def write_conversations(path: Path, count: int) -> None:
    """Plain conversations of one to four exchanges, each turn a few lines of the demo text."""
    lines = [line.strip() for line in demo_text().splitlines() if line.strip()]
    draw = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(lines, k=draw.randint(1, 3)))}

    with path.open("w") as file:
        for _ in range(count):
            messages = [turn(role) for role in ("user", "assistant") * draw.randint(1, 4)]
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(data: Data) -> tuple[float, int]:
    """What `gacc prepare` does with the text: hash, tokenise, split and describe it."""
    if data.chat_template:  # These import torch, which the figures for text leave out.
        from gacc.recipes.data.corpora import chat_corpus
        from gacc.recipes.hub.source import Pretrained

        corpus = chat_corpus(data, None, Pretrained(data.tokenizer, None))
    else:
        corpus = TextCorpus(Preprocessor(data, "causal"))
    started = time.perf_counter()
    corpus.describe()
    seconds = time.perf_counter() - started
    return seconds, peak_resident_bytes()


def row(title: str, path: Path, **keys: Any) -> tuple[str, ...]:
    """Measures one file with a cold cache, and then removes it."""
    data = Data(path=str(path), cache_dir=str(path.with_name("cache")), **keys)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(measure, data).result()
    size = path.stat().st_size / MB
    shutil.rmtree(data.cache_dir)
    path.unlink()
    return title, path.suffix, f"{size:.4g}", f"{seconds:.1f}", f"{size / seconds:.1f}", f"{peak / MB:.0f}"


def main(options: argparse.Namespace) -> None:
    large = 2 * MB if options.tiny else 1000 * MB
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bpe = folder / "bpe"
        Preprocessor(Data(cache_dir=str(folder / "demo")), "causal").tokenizer.save(bpe)
        for title, tokenizer, suffix, largest in (
            ("bytes", "bytes", ".txt", large),
            ("bytes", "bytes", ".jsonl", large),
            ("byte-level BPE", str(bpe), ".txt", large // 5),
        ):
            for size in (largest // 10, largest):
                path = folder / f"corpus{suffix}"
                write(path, size)
                rows.append(row(title, path, tokenizer=tokenizer))
        counts = (200,) if options.tiny else (20_000, 200_000)
        for count in counts:
            path = folder / "chats.jsonl"
            write_conversations(path, count)
            keys = {"tokenizer": str(bpe), "chat_template": "chatml", "seq_len": 2048}
            rows.append(row(f"byte-level BPE, {count:,} conversations", path, **keys))
    tables.table("Preparing one file", ("tokenizer", "file", "MB", "seconds", "MB a second", "peak MB"), rows)
