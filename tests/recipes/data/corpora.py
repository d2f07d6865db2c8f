"""Small corpora for the tests of text."""

import csv
import io
import json

from gacc.recipes.data.corpora import labelled_corpus, text_corpus
from gacc.recipes.objectives.choice import SHIPPED
from gacc.recipes.settings import Data

TEXT = "".join(f"Line {n}: the naïve café sold {n * 37} loaves — [MASK] 文字.\n" for n in range(60))
ROWS = [
    ("plain words", "no"),
    ('She said "yes", twice; then\tleft', "yes"),
    ("two\nlines | naïve 文字", "no"),
    ('"Quoted" at the start', "yes"),
    ("007", "maybe"),
]


def corpus(path, style="causal", run_dir=None, pretrained=None, objective="single_label", **keys):
    data = Data(**({"path": path and str(path), "tokenizer": "bytes", "seq_len": 16} | keys))
    if style == "labelled":
        return labelled_corpus(data, SHIPPED[objective].label_kind, run_dir, pretrained)
    return text_corpus(data, style, run_dir, pretrained)


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def text_of(path, **keys):
    """The whole source, read back from its byte tokens."""
    windows = corpus(path, seq_len=1, **({"eval_path": str(path)} | keys)).dataset("train")
    return bytes([windows[0][0], *(window[1] for window in windows)]).decode()


def rows_of(path, **keys):
    made = corpus(path, "labelled", seq_len=512, eval_path=str(path), **keys)
    return [(bytes(ids[1:-1].tolist()).decode(), made.labels[label]) for ids, label in made.dataset("train")]


def table(rows=ROWS, separator=",", header=("text", "label"), **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


def jsonl(rows=ROWS, header=("text", "label")):
    return "".join(json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
