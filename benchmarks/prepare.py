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

from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.sources.demo import demo_text
from gacc.recipes.data.text.corpus import TextCorpus
from gacc.recipes.settings import Data

MB = 1_000_000


def write(path: Path, size: int) -> None:
    """The demo text over and over."""
    text = demo_text()
    if path.suffix == ".jsonl":
        lines = text.splitlines()
        text = "".join(json.dumps({"text": " ".join(lines[i : i + 20])}) + "\n" for i in range(0, len(lines), 20))
    block = text.encode()
    with path.open("wb") as file:
        while (left := size - file.tell()) > 0:
            file.write(block if left > len(block) else block[: block.index(b"\n", left - 1) + 1])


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
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, 1024 * int(status["VmHWM"].split()[0])


def row(title: str, path: Path, **keys) -> tuple[str, ...]:
    """Measures one file with a cold cache, and then removes it."""
    data = Data(path=str(path), cache_dir=str(path.with_name("cache")), **keys)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(measure, data).result()
    size = path.stat().st_size / MB
    shutil.rmtree(data.cache_dir)
    path.unlink()
    return title, path.suffix, f"{size:.4g}", f"{seconds:.1f}", f"{size / seconds:.1f}", f"{peak / MB:.0f}"


def main(options: argparse.Namespace) -> None:
    from benchmarks import tables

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
                write(path := folder / f"corpus{suffix}", size)
                rows.append(row(title, path, tokenizer=tokenizer))
        for count in (200,) if options.tiny else (20_000, 200_000):
            write_conversations(path := folder / "chats.jsonl", count)
            keys = {"tokenizer": str(bpe), "chat_template": "chatml", "seq_len": 2048}
            rows.append(row(f"byte-level BPE, {count:,} conversations", path, **keys))
    tables.table("Preparing one file", ("tokenizer", "file", "MB", "seconds", "MB a second", "peak MB"), rows)
