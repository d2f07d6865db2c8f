"""Which files are read, and as what."""

import bz2
import io
import json
import lzma
import os

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from fsspec.compression import compr

from gacc.launcher.errors import InputError
from gacc.recipes.data.cache import checksums
from gacc.recipes.data.formats import decoding
from tests.recipes.data.corpora import ROWS, TEXT, corpus, jsonl, rows_of, saved, table, text_of

OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def written(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def zstd(content):
    def write(out):
        with compr["zstd"](out, mode="w") as file:
            file.write(content)

    return written(write)


def arrow(new, objects=OBJECTS):
    def write(out):
        with new(out, (made := pa.Table.from_pylist(objects)).schema) as writer:
            writer.write_table(made, 2)

    return written(write)


def parquet(objects=OBJECTS):
    return written(lambda out: pq.write_table(pa.Table.from_pylist(objects), out))


FILES = {
    **dict.fromkeys(["a.jl", "a.jsonlines", "a.jsonl.1", "a.jsonl-00000-of-00002", "a.JSONL.2.gz"], jsonl()),
    "a.json": json.dumps(OBJECTS),
    "indented.json": ("\n" + json.dumps(OBJECTS, indent=2, ensure_ascii=False) + "\n")
    .replace("\n", "\r\n")
    .encode("utf-16"),
    "a.jsonl.zst": zstd(jsonl(ROWS[:2]).encode()) + zstd(jsonl(ROWS[2:]).encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "a.json.bz2": bz2.compress(json.dumps(OBJECTS).encode()),
    "a.parquet.zst": zstd(parquet()),
    "a.arrow": arrow(pa.ipc.new_stream),
    "a.feather": arrow(pa.ipc.new_file),
    "s3:/zip::a*[1]?.jsonl.xz": lzma.compress(jsonl().encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "BLOCK", 7)
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, name, FILES[name])
    assert rows_of(name.replace(":/", "://")) == ROWS


def test_format_and_encoding_say_what_a_file_does_not(tmp_path):
    assert rows_of(saved(tmp_path, "part-00000", jsonl()), format="jsonl") == ROWS
    assert text_of(tmp_path / "part-00000", format="text") == jsonl()
    rows = [("café €", "a"), ("naïve", "b")]
    for name, encoding in {"a.csv": "cp1252", "marked.csv": "utf-8-sig", "wide.csv": "utf-16"}.items():
        assert rows_of(saved(tmp_path, name, table(rows).encode(encoding)), encoding="cp1252") == rows
    assert text_of(saved(tmp_path, "a.txt", "文字\n".encode("shift_jis")), encoding="shift_jis") == "文字\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("start", ["“Quoted”", "一文", "Да это он, да " * 400], ids=["quote", "Chinese", "Russian"])
def test_wide_text_with_no_mark_may_start_with_any_character(tmp_path, start, encoding):
    assert text_of(saved(tmp_path, "a.txt", (start + TEXT).encode(encoding))) == start + TEXT


@pytest.mark.parametrize(
    "text", ["[Enter a ghost]\n", "{a, b}\n", "Well, text, he said\n", "PAR1 is a gene\n", '{"a": 1} is JSON\n']
)
def test_prose_that_starts_like_rows_is_prose(tmp_path, text):
    assert text_of(saved(tmp_path, "a.txt", text)) == text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"encoding": "klingon"}, "data.encoding cannot be 'klingon'"),
        ({"encoding": "idna"}, "data.encoding cannot be"),
        ({"encoding": "zlib"}, "data.encoding cannot be 'zlib'"),
        ({"encoding": "latin-1"}, "Parquet or Arrow"),
        ({"format": "csv", "path": None}, "data.format is for files"),
    ],
)
def test_a_format_or_encoding_that_cannot_apply(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        corpus(**{"path": saved(tmp_path, "a.parquet", parquet())} | keys).describe()


@pytest.mark.parametrize("form", ["data/{}-00000-of-00001.jsonl", "{}/0.jsonl", "wiki.{}.jsonl", "{}_sft.jsonl"])
def test_a_hub_folder_gives_each_key_its_split(tmp_path, form):
    for split in "train", "validation", "test":
        saved(tmp_path, form.format(split), jsonl([(f"{split} " * 9, 0)]))
    saved(tmp_path, "README.md", "A card")
    made = corpus(tmp_path, eval_path=str(tmp_path))
    for split, word in ("train", "train"), ("eval", "validation"):
        assert set(bytes(made.dataset(split).store.tokens).decode().split()) == {word}
    plan = corpus(tmp_path).describe()
    assert plan["read"] == f"{form.format('train')}, as jsonl"
    assert plan["left out"] == (
        f"README.md (not data); {form.format('test')}, {form.format('validation')} (not of the train split)"
    )
    assert "several splits" in corpus(tmp_path / "**/*.jsonl").describe()["read"]


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("dog-training.txt emma.txt the-turing-test.txt", ""),
        ("dev_notes.txt train_times.txt", ""),
        ("extra.txt train.txt", "val.txt dev_matched.txt"),
        ("dev-docs-train.txt wiki-train.txt", "wiki-test.txt"),
        ("test_train.txt", "test_val.txt test_test.txt"),
        ("data/train-00000-of-00001.txt", "data/unsupervised-00000-of-00001.txt load.py notes.md CITATION.bib"),
    ],
)
def test_which_names_are_of_another_split(tmp_path, read, left_out):
    for name in f"{read} {left_out}".split():
        saved(tmp_path, name, name)
    assert text_of(tmp_path, eval_path=str(saved(tmp_path, ".eval", "a b"))).split() == read.split()


@pytest.mark.parametrize("pattern", ["", "*"])
def test_what_spark_writes(tmp_path, pattern):
    rows = [(text, label.replace("maybe", "a/b c")) for text, label in ROWS]
    made = pa.Table.from_pylist([{"text": text, "label": label} for text, label in rows])
    pyarrow.dataset.write_dataset(made, tmp_path, format="parquet", partitioning=["label"], partitioning_flavor="hive")
    for name in "_committed_123", "_started_123", "_common_metadata", "_SUCCESS":
        saved(tmp_path, name, "{}")
    assert sorted(rows_of(tmp_path / pattern)) == sorted(rows)
    (tmp_path / "label=no").rename(tmp_path / "label=other")
    assert {label for _, label in rows_of(tmp_path / pattern)} == {"a/b c", "other", "yes"}


@pytest.mark.parametrize(
    ("cell", "value"), [("3.8", 3.8), ("3,8", 3.8), ("nan", float("nan")), ("[0, 1]", [0, 1]), ("NULL", None)]
)
def test_one_rule_for_labels_in_every_format(tmp_path, cell, value):
    messages = set()
    files = {"a.csv": table([("a", cell)]), "a.jsonl": jsonl([("a", value)]), f"label={cell}/a.csv": "text\na\n"}
    for name, content in (files | {"a.parquet": parquet([{"text": "a", "label": value}])}).items():
        with pytest.raises(InputError, match="a label is a name or a whole number") as caught:
            rows_of(saved(tmp_path, name, content))
        messages.add(str(caught.value).partition(": the field")[2])
    assert len(messages) == 1


def test_names_that_only_resemble_those_stay_labels(tmp_path):
    rows = [("a", label) for label in ("None", "NA", "[other]", "1.2.3", "3 stars", "-1")]
    assert rows_of(saved(tmp_path, "a.csv", table(rows))) == rows


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_a_saved_dataset_keeps_the_order_of_its_labels(tmp_path, prefix):
    datasets = pytest.importorskip("datasets")
    names = ["sadness", "joy", "anger", "fear"]
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    splits = {name: {"text": [name] * 3, "label": [2, 0, 1]} for name in ("train", "test")}
    datasets.DatasetDict(
        {name: datasets.Dataset.from_dict(rows, features) for name, rows in splits.items()}
    ).save_to_disk(tmp_path)
    assert rows_of(f"{prefix}{tmp_path}") == [("train", "anger"), ("train", "sadness"), ("train", "joy")]
    assert corpus(f"{prefix}{tmp_path}", "labelled").labels == names


def test_tokens_that_were_overwritten_are_rebuilt(tmp_path, caplog):
    path, cache = saved(tmp_path, "a.txt", TEXT), str(tmp_path / "cache")
    text_of(path, cache_dir=cache)
    (tokens,) = tmp_path.glob("cache/tokens/*/tokens.bin")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert text_of(path, cache_dir=cache) == TEXT and "damaged" in caplog.text


def test_a_large_entry_is_read_whole_only_once_it_has_been_touched(tmp_path, monkeypatch):
    file = saved(tmp_path, "tokens.bin", b"\1" * (8 << 20))
    checksums.record(tmp_path)
    reads, whole, written_at = [], checksums._whole, file.stat().st_mtime_ns
    monkeypatch.setattr(checksums, "_whole", lambda path: reads.append(path) or whole(path))
    assert checksums.is_sound(tmp_path) and not reads
    os.utime(file, (1, 1))
    assert checksums.is_sound(tmp_path) and checksums.is_sound(tmp_path) and len(reads) == 1
    file.write_bytes(b"\1" * 20_000 + b"\0" + b"\1" * ((8 << 20) - 20_001))  # Between two samples.
    assert not checksums.is_sound(tmp_path)
    file.write_bytes(bytes(8 << 20))
    os.utime(file, ns=(written_at, written_at))  # As a failing disk would leave it.
    assert not checksums.is_sound(tmp_path)
