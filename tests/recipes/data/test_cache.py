import errno
import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.sources import files
from gacc.recipes.data.text import corpus as corpus_module
from tests.recipes.data.corpora import TEXT, corpus, saved, text_of


def race(root, build):
    start = threading.Barrier(4)

    def enter(_):
        start.wait()
        return (cache.entry(root, "entry", build) / "file").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(enter, range(4))) == ["whole"] * 4
    assert sorted(path.name for path in root.iterdir()) == ["entry", "entry.lock"]


def test_one_of_many_builds_an_entry(tmp_path):
    builds = []
    race(tmp_path, lambda folder: builds.append((folder / "file").write_text("whole")))
    assert len(builds) == 1


def test_a_race_is_safe_on_a_file_system_with_no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    all_building = threading.Barrier(4)
    race(tmp_path, lambda folder: (all_building.wait(60), (folder / "file").write_text("whole")))


def test_what_a_killed_process_left_is_cleared(tmp_path):
    partials = []
    with pytest.raises(ZeroDivisionError):
        cache.entry(tmp_path, "entry", lambda folder: partials.append(folder) or 1 / 0)
    partials[0].mkdir()
    race(tmp_path, lambda folder: (folder / "file").write_text("whole"))


def test_the_key_is_the_content_and_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setenv("GACC_CACHE", str(tmp_path / "cache"))
    calls, tokenise = [], corpus_module.tokenise
    monkeypatch.setattr(corpus_module, "tokenise", lambda *args: calls.append(tokenise(*args)))
    corpus(saved(tmp_path, "a.txt", TEXT)).describe()
    corpus(saved(tmp_path, "moved.txt", TEXT), seq_len=32).describe()
    assert len(calls) == 1
    corpus(tmp_path / "a.txt", tokenizer=None).describe()
    assert len(calls) == 2
    for file in (tmp_path / "cache/tokens").glob("*/tokens.bin"):
        file.write_bytes(b"cut short")
    assert text_of(tmp_path / "a.txt") == TEXT and len(calls) == 3


def test_a_large_file_is_hashed_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_REMEMBER_FROM_BYTES", 1)
    for text in "first\n", "and second\n":
        assert text_of(saved(tmp_path, "a.txt", text)) == text


def test_a_cache_that_cannot_be_written(tmp_path):
    path = saved(tmp_path, "a.txt", TEXT)
    with pytest.raises(InputError, match=r"Cannot fill the cache.*data\.cache_dir or GACC_CACHE"):
        corpus(path, cache_dir=str(path / "cache")).describe()
