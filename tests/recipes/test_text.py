import gzip
import hashlib
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from gacc.launcher.errors import InputError
from gacc.recipes.text import wordpiece
from gacc.recipes.text.corpus import Corpus, load_corpus

TEXT = "".join(f"Line {n}: the naïve café sold {n * 37} loaves — [MASK] 文字.\n" for n in range(60))


def load(tmp_path, raw, seq_len=16):
    path = tmp_path / "[my] text.txt"
    path.write_bytes(raw)
    return load_corpus(str(path), seq_len)


def test_the_demo_corpus_is_the_same_in_another_process():
    script = (
        "import hashlib; from gacc.recipes.text.corpus import load_corpus; c = load_corpus(None, 32);"
        "print(hashlib.sha256(c.train.tobytes() + c.eval.tobytes()).hexdigest())"
    )
    env = os.environ | {"PYTHONHASHSEED": "123", "TOKENIZERS_PARALLELISM": "true"}
    other = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    corpus = load_corpus(None, 32)
    assert other.strip() == hashlib.sha256(corpus.train.tobytes() + corpus.eval.tobytes()).hexdigest()
    assert len(corpus.train) > 2000 and len(corpus.eval) > 100
    repeats = len(set(map(bytes, corpus.train)) & set(map(bytes, corpus.eval)))
    assert repeats < len(corpus.eval) / 100


def test_tied_merges_break_the_same_way_every_time():
    words = [" ".join(a + b + c for a in "abcdefghijkl" for b in "mnopqrst" for c in "uvwxyz01")]
    first, *others = (wordpiece.train(words).get_vocab() for _ in range(5))
    assert len(first) == 512 and all(other == first for other in others)


def test_packing_keeps_the_text_in_order_and_holds_rows_out(tmp_path):
    corpus = load(tmp_path, TEXT.encode())
    ids = wordpiece.train([TEXT]).encode(TEXT).ids
    rows = [[wordpiece.CLS, *ids[i : i + 14], wordpiece.SEP] for i in range(0, len(ids) - 13, 14)]
    held_out = corpus.eval.tolist()
    assert len(held_out) == len(rows) // 20 > 0
    assert corpus.train.tolist() == [row for row in rows if row not in held_out]
    assert set(ids) <= set(corpus.ordinary_ids)


@pytest.mark.parametrize(("words", "sizes"), [(14, (1, 0)), (28, (1, 1))])
def test_the_smallest_texts(tmp_path, words, sizes):
    corpus = load(tmp_path, b"a " * words)
    assert (len(corpus.train), len(corpus.eval)) == sizes


def test_the_frequency_baseline():
    corpus = Corpus(np.array([[0, 1, 1, 2, 0]]), np.array([[0, 1, 2, 2, 0]]), 3, 0, range(1, 3))
    assert corpus.frequency_loss() == pytest.approx(-(math.log(3 / 6) + 2 * math.log(2 / 6)) / 3)


@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_way_a_file_is_saved_does_not_change_its_tokens(tmp_path, encoding, newline):
    saved = load(tmp_path, TEXT.strip().replace("\n", newline).encode(encoding))
    np.testing.assert_array_equal(saved.train, load(tmp_path, TEXT.encode()).train)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x01\x02", "it has 0 tokens"),
        (b"a b c", "it has 3 tokens.*data.seq_len=5 or less"),
        (b"one\r\ntwo\r\ncaf\xe9 au lait", "line 3: byte 0xe9 is not valid UTF-8.*Save"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
        (TEXT.encode() + b"\0", "line 61: a NUL"),
        (gzip.compress(TEXT.encode(), mtime=0), "line 1: .*not compressed"),
    ],
    ids=["empty", "blank", "controls", "short", "latin-1", "cut", "nul", "gzip"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, raw, message):
    with pytest.raises(InputError, match=rf"\[my\] text.txt.*{message}"):
        load(tmp_path, raw)


@pytest.mark.parametrize(("name", "cause"), [("absent.txt", "No such file"), ("", "Is a directory")])
def test_a_path_that_is_not_a_file(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"data.path: cannot read .*{name}: {cause}"):
        load_corpus(str(tmp_path / name), 16)
