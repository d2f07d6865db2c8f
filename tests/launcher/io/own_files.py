"""Tiny runs in the working directory, and what a folder holds."""

import os
from pathlib import Path

from gacc.launcher.io.staging import files_in
from tests.cli import gacc_here
from tests.recipes.samples import reviews, write_rows

TINY = ["device=cpu", "ops.backend=torch", "data.seq_len=8", "batch.size=2", "schedule=constant", "train.steps=2"]
SHAPE = ["model.layers=1", "model.hidden=8"]
GPT = ["train", "+recipe=gpt", *TINY, *SHAPE, "data.path=rows.jsonl"]
CLASSIFY = ["train", "+recipe=classify", "model.pretrained=null", *TINY, *SHAPE, "data.path=rows.jsonl"]
PROMPTS = ["eval.prompts=[the]", "eval.max_new_tokens=1"]


def write_data(path="rows.jsonl"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_rows(Path(path), reviews(40, 0))


def put(path, content=b"The user's own.\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def held(folder="."):
    """Every file's bytes, every link's target, and every folder."""
    found = dict.fromkeys(Path(folder).rglob("*"))
    return found | {
        path: path.readlink() if path.is_symlink() else path.read_bytes() for path in files_in(Path(folder))
    }


def succeed(*words):
    done = gacc_here(*words)
    assert done.status == 0, done.err
    return done


def refused(*words, naming):
    """Asserts status 2, a message with the text `naming`, and that nothing under the working directory changed."""
    before = held()
    done = gacc_here(*words)
    assert done.status == 2 and os.fspath(naming) in done.err, done.err
    assert held() == before
