import csv
import gzip
import io
import lzma
import os
import typing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding, readers, rows
from gacc.recipes.settings import Format
from tests.recipes.data.corpora import ROWS, TEXT, corpus, jsonl, rows_of, saved, table, text_of

SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n \n".encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
}


def parquet(columns):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, row_group_size=2)
    return out.getvalue()


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_the_way_a_file_is_saved_does_not_change_its_tokens(tmp_path, monkeypatch, save):
    monkeypatch.setattr(decoding, "BLOCK", 37)  # Characters and line ends straddle blocks.
    text = f"  indented\n\n\n{TEXT}"
    assert text_of(saved(tmp_path, "a.txt", save(text))) == text
    for name, content in {"a.csv": table(), "a.TSV.gz": table(separator="\t"), "a.jsonl": jsonl()}.items():
        assert rows_of(saved(tmp_path, name, save(content))) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        table(separator=";"),
        table(separator="|", quoting=csv.QUOTE_ALL),
        table(header=(" TEXT ", "Label")),
        'Reviews of "2024, by text length\n,\n\n' + table(),
        "sep=;\n" + table(separator=";"),
        table([(label, 1, text, "") for text, label in ROWS], header=("label", "", "text", "")),
        table(ROWS[:2]) + ",\n\n\ufeff" + table(ROWS[2:]),
    ],
    ids=["semicolons", "bars", "case", "title", "sep line", "other columns", "joined"],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    assert rows_of(saved(tmp_path, "a.csv", content)) == ROWS


def test_data_format_takes_each_format_that_has_a_reader():
    assert set(typing.get_args(Format)) == {*readers.FORMATS, "tokens"}


def test_quotes_in_a_tsv_that_does_not_quote_are_text(tmp_path):
    plain = [('"Hi," she said', "a"), ('"never closed', "b"), ("between", "a"), ('5 feet 3"', "b"), ('"last', "a")]
    assert rows_of(saved(tmp_path, "a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("text", "label"), *plain]))) == plain


def test_commas_in_a_single_column_are_text(tmp_path):
    assert text_of(saved(tmp_path, "a.csv", 'Text\na, b\n"c, d"\n')) == "a, b\nc, d\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_and_other_field_names(tmp_path, pack):
    content = pack(parquet({"Body Text": [text for text, _ in ROWS], "class": [label for _, label in ROWS]}))
    assert rows_of(saved(tmp_path, "a.parquet.gz", content), text_field="body_text", label_field="class") == ROWS


def test_a_label_is_the_same_however_it_is_spelled(tmp_path):
    path = saved(tmp_path, "a.jsonl", jsonl([("a", label) for label in (1, "1", 1.0, "1.0", True, "TRUE")]))
    assert [label for _, label in rows_of(path)] == ["1"] * 4 + ["true"] * 2


def test_folders_and_globs(tmp_path):
    top = tmp_path / "my [data]"
    for name in ("b.txt", "a/z.txt", "wiki_00", ".hidden", "README.md"):
        saved(top, name, name)
    saved(top, "c.jsonl", jsonl([("row", 0), ("", 0)]))
    saved(top, "empty.csv", "")
    (top / "a/loop").symlink_to(top)
    assert text_of(top) == "a/z.txt\nb.txt\nrow\nwiki_00\n"
    assert text_of(top, eval_path=str(top / "b.txt")) == "a/z.txt\nrow\nwiki_00\n"
    (top / "a/loop").unlink()
    assert text_of(top / "**/*.txt") == "a/z.txt\nb.txt\n"


BAD = {
    "empty.txt": (b"", " is empty"),
    "blank.txt": (b"\xef\xbb\xbf \r\n", " is empty"),
    "header.csv": ("text,label\n", " is empty"),
    "short.txt": ("a b c", " is too short: it has 6 tokens.*needs 17.*data.seq_len=5 or less"),
    "latin.txt": (b"one\r\ntwo\r\ncaf\xe9 au lait", ", line 3: byte 0xe9 is not valid UTF-8.*data.encoding"),
    "late.txt": (b"line\n" * 300_000 + b"\xff", ", line 300001: byte 0xff"),
    "cut.txt": ("one\ntwo".encode("utf-16")[:-1], ", line 2: .* not valid UTF-16"),
    "nul.txt": (TEXT + "\0", ", line 61: a NUL"),
    "cut.txt.gz": (gzip.compress(TEXT.encode())[:-20], ".*gzip data is cut short"),
    "sheet.xlsx": (b"PK\x03\x04\0\0", " is a zip archive"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b', ", line 3: broken JSON .Unterminated string"),
    "array.json": ('[\n{"text": "a"}\n{"text": "b"}]', ", line 3: broken JSON .expected ','"),
    "open.json": ('[{"text": "a"},\n{"text": "b"}', ", line 2: .*never closed"),
    "inner.json": ('[{"text": "a"},\n{"text":\nb}]', ", line 3: broken JSON .Expecting value"),
    "strings.json": ('[{"text": "a"}, "b"]', ", line 1, row 2: a JSON value that is not an object"),
    "two.json": ('[{"text": "a"}]\n[{"text": "b"}]', ", line 2: .*more follows the array"),
    "comma.csv": ("label,text,\na,Hello, world\n", ", line 2: the row has 3 field.*header has 2"),
    "cut.txt.xz": (lzma.compress(TEXT.encode())[:-20], ".*xz data is cut short"),
    "part-00000": ('{"text": "a"}\n', ", line 1: .*data.format=jsonl"),
    "rows.txt": ('{"id": 1, "text": "a"}\n', ", line 1: .*data.format=jsonl"),
    "rows.dat": ("id;text\n1;a\n", ", line 1: .*data.format=csv"),
    "000001_0": (parquet({"text": ["a"]}), ", line 1: .*data.format=parquet"),
    "field.jsonl": ('{"text": "a"}\n{"body": "b"}', ", line 2: there is no field 'text'.*'body'.*data.text_field"),
    "null.jsonl": ('{"text": null}', ", line 1: the field 'text' holds null"),
    "half.jsonl": (r'{"text": "\ud83d"}', ", line 1: .*half of a character"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 200 + "]" * 200 + "}", ", line 1: .*more than 200 deep"),
    "deeper.jsonl": ("[" * 1_000_000, ", line 1: .*(more than 200 deep|broken JSON)"),
    "field.csv": ("Title\nid;body\n1;a\n", ", line 2.*no field 'text'.*'id', 'body'"),
    "value.csv": ("id,kind,body\n1,text,a\n2,text,b\n", ", line 1.*no field 'text'.*'kind', 'body'"),
    "twice.csv": ("text,text\na,b\n", ", line 1: 2 fields are called 'text'"),
    "more.csv": ('id,text\n1,"a\nb"\n2,c, d\n', ", line 4: the row has 3 field.*header has 2"),
    "fewer.csv": ("id,text\n1\n", ", line 2: the row has 1 field"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', ", line 3: a quote is never closed"),
    "field.parquet": (parquet({"body": ["a"]}), ": there is no field 'text'.*'body'"),
    "null.parquet": (parquet({"text": ["a", "b", None]}), ", row 3: the field 'text' holds null"),
    "cut.parquet": (parquet({"text": ["a"]})[:-9], ".*cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_line_and_the_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=rf"\[red\] {name}{message}"):
        corpus(saved(tmp_path, f"[red] {name}", content)).dataset("train")


@pytest.mark.parametrize(
    ("name", "start", "filler"), [("a.jsonl", '\n{"text": "', "x"), ("a.csv", 'id,text\n1,"', "x\n")]
)
def test_an_endless_row_is_refused_without_reading_on(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(decoding, "BLOCK", 256)
    with pytest.raises(InputError, match="line 2: a row of more than 1,000 characters"):
        text_of(saved(tmp_path, name, (start + filler * 5000).encode() + b"\xff"))


def test_rows_below_the_limits_are_read(tmp_path):
    text = "[{x " * 100_000
    nested = f'{{"text": "{text}y", "x": {"[" * 199}{"]" * 199}}}'
    for path in saved(tmp_path, "a.jsonl", nested), saved(tmp_path, "a.csv", f'text\n"{text}y"'):
        assert corpus(path).describe()["tokens"].startswith("400,002 in")


def test_paths_that_hold_no_text(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"absent": "no such file", "*.txt": "no file matches", "empty": "empty", "pipe": "pipe"}.items():
        with pytest.raises(InputError, match=f"data.path: .*{cause}"):
            corpus(tmp_path / name).dataset("train")


@pytest.mark.slow
def test_a_dataset_of_the_datasets_package(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["neg", "pos"])})
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"{name} a", f"{name} b"], "label": labels}, features)
        for name, labels in {"train": [1, 0], "validation": [0, 1], "test": [-1, -1]}.items()
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert rows_of(f"hf:{tmp_path}") == [("train a", "pos"), ("train b", "neg")]
    for split, text in {"validation[50%:]": b"validation b", "validation[:-1]": b"validation a"}.items():
        [(ids, _)] = corpus(f"hf:{tmp_path}", "labelled", eval_path=f"hf:{tmp_path}@{split}").dataset("eval")
        assert bytes(ids[1:-1].tolist()) == text
    held_out = corpus(f"hf:{tmp_path}", "labelled", eval_path=f"hf:{tmp_path}").dataset("eval")
    assert bytes(held_out[0][0][1:-1].tolist()) == b"validation a"
    with pytest.raises(InputError, match=r"@test, row 1: the field 'label' holds null"):
        rows_of(f"hf:{tmp_path}@test")
    with pytest.raises(InputError, match=r"no split dev.*@train, @validation"):
        rows_of(f"hf:{tmp_path}@dev")


@pytest.mark.slow
def test_a_dataset_repository_is_read_again_when_it_changes(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for expected in ROWS, ROWS[:2]:
        saved(tmp_path, "set/train.jsonl", jsonl(expected))
        assert rows_of(f"hf:{tmp_path}/set@train") == expected


def test_an_accent_in_a_name_is_the_same_however_it_is_saved(tmp_path):
    path = saved(tmp_path, "a.csv", "text,cate\u0301gorie\na,caf\xe9\nb,cafe\u0301\nc,tea\n")
    assert rows_of(path, label_field="cat\xe9gorie") == [("a", "caf\xe9"), ("b", "caf\xe9"), ("c", "tea")]
