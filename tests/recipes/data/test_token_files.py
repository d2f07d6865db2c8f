import gzip
import os
import pickle

import numpy as np
import pytest
import torch

from gacc.launcher.errors import BadSample, InputError
from gacc.recipes.data.sources import token_files
from tests import ranks
from tests.launcher.checkpoint.runs import go, go_each, names, saved
from tests.recipes.data.corpora import TEXT, corpus, text_of
from tests.recipes.data.token_writers import llmc, megatron, nanogpt, npy

IDS = np.frombuffer(TEXT.encode(), np.uint8)
GPT = {"task._target_": "gacc.recipes.gpt.GptTask", "task.model": {"layers": 2, "hidden": 16, "dropout": 0.0}}


def shards(folder):
    """A folder as llm.c's scripts leave it, but in several formats, and with a window across each seam."""
    folder.mkdir()
    for number, (write, part) in enumerate(zip((llmc, npy, megatron), np.split(IDS, [1001, 1008]), strict=True)):
        write(folder / f"web_train_{number:06}", part)
    llmc(folder / "web_val_000000", IDS[:99])
    (folder / "prepare.py").write_text("print()")
    (folder / "meta.pkl").write_bytes(pickle.dumps({}))
    return folder


KINDS = {
    "nanoGPT": (lambda at: nanogpt(at, IDS), {}),
    "uint32": (lambda at: nanogpt(at, IDS, "uint32"), {"token_dtype": "uint32"}),
    "uint8": (lambda at: nanogpt(at, IDS, "uint8"), {"token_dtype": "uint8"}),
    "llm.c": (lambda at: llmc(at, IDS), {}),
    "llm.c for Llama": (lambda at: llmc(at, IDS, "uint32"), {"token_dtype": "uint32"}),
    "Megatron": (lambda at: megatron(at, IDS), {}),
    "Megatron's prefix": (lambda at: megatron(at, IDS, "int32").with_suffix(""), {}),
    "Megatron's index": (lambda at: megatron(at, IDS, "uint8").with_suffix(".idx"), {}),
    "npy": (lambda at: npy(at, IDS), {}),
    "big-endian rows": (lambda at: npy(at, IDS.reshape(-1, 1), ">u2"), {}),
    "OLMo": (lambda at: nanogpt(at, IDS).rename(at.with_suffix(".npy")), {"token_dtype": "uint16"}),
    "another ending": (lambda at: nanogpt(at, IDS).rename(at.with_suffix(".dat")), {"format": "tokens"}),
    "shards": (shards, {}),
}


def keys_of(path, **data):
    return GPT | {"task.data": {"path": str(path), "tokenizer": "bytes", "seq_len": 16, **data}, "data.shuffle": True}


@pytest.mark.slow
def test_each_kind_gives_the_losses_of_its_text_and_puts_nothing_in_the_cache(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    runs = [
        keys_of(write(tmp_path / str(number)), cache_dir=str(tmp_path / "cache"), **data)
        for number, (write, data) in enumerate(KINDS.values())
    ]
    expected, *results = ranks.train_each(2, [keys_of(text), *runs])
    for kind, result in zip(KINDS, results, strict=True):
        assert result.column("loss") == expected.column("loss"), kind
        assert result.column("eval_loss", "eval") == expected.column("eval_loss", "eval"), kind
    assert not (tmp_path / "cache").exists()
    assert "web_train_000000.bin, as llm.c tokens of uint16" in result.summary["read"]
    assert "meta.pkl, prepare.py (not tokens)" in result.summary["left out"]
    assert len({corpus(**keys["task.data"]).fingerprint() for keys in runs}) == 1


@pytest.mark.parametrize("style", ["causal", "masked"])
def test_every_window_is_that_of_the_text_also_in_a_worker(tmp_path, style):
    (text := tmp_path / "text.bin").write_text(TEXT)  # Text stays text, whatever its name.
    folder = str(shards(tmp_path / "shards"))
    ours = pickle.loads(pickle.dumps(corpus(folder, style, stride=3, eval_path=folder).dataset("train")))
    np.testing.assert_array_equal(ours, corpus(text, style, stride=3, eval_path=str(text)).dataset("train"))
    assert len(pickle.dumps(ours)) < len(IDS) + 8 * 256
    assert len(corpus(text, style, eval_path=folder).dataset("eval")) == {"causal": 6, "masked": 7}[style]


def test_text_with_control_characters_is_still_text(tmp_path):
    (path := tmp_path / "log.bin").write_text(text := "\x1b[31mred\x1b[0m and plain\n" * 9)
    assert text_of(path) == text.rstrip("\n") + "\n"


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)
    return path


def beside(path, name, content):
    path.with_name(name).write_bytes(content)
    return path


BAD = {
    "no whole number of uint16": (lambda at: cut(nanogpt(at, IDS), 1), {}),
    "no whole number of uint32": (lambda at: nanogpt(at, IDS[:101]), {"token_dtype": "uint32"}),
    "looks like ids of 32 bits.*data.token_dtype=uint32": (lambda at: nanogpt(at, IDS, "uint32"), {}),
    "llm.c header or index gives 3,": (lambda at: cut(llmc(at, IDS), 2), {}),
    "token_dtype=uint32, but .* llm.c file of uint16": (lambda at: llmc(at, IDS), {"token_dtype": "uint32"}),
    "token_dtype=uint16, but .* NumPy file of int64": (lambda at: npy(at, IDS), {"token_dtype": "uint16"}),
    "Megatron header or index gives": (lambda at: cut(megatron(at, IDS), 2), {}),
    "idx is cut short": (lambda at: cut(megatron(at, IDS).with_suffix(".idx"), 9), {}),
    "not Megatron's index": (lambda at: beside(nanogpt(at, IDS), "a.idx", b"TNTIDX"), {}),
    "not a whole NumPy array": (lambda at: cut(npy(at, IDS), 8), {}),
    "holds float32": (lambda at: npy(at, IDS, "float32"), {}),
    "Fortran's order": (lambda at: npy(at, IDS[:100].reshape(10, 10).T), {}),
    "no NumPy header": (lambda at: nanogpt(at, IDS).rename(at.with_suffix(".npy")), {}),
    "a.bin is empty": (lambda at: nanogpt(at, []), {}),
    "too short: it has 5 tokens": (lambda at: nanogpt(at, IDS[:5]), {}),
    "a.bin: token 3 has the id 256, beyond the model's vocabulary of 256": (
        lambda at: nanogpt(at, [1, 2, 256, *IDS]),
        {},
    ),
    "token 2 has the id -100": (lambda at: npy(at, [1, -100, *IDS.tolist()]), {}),
    "the id 4000000000": (lambda at: npy(at, [4_000_000_000, *IDS.tolist()]), {}),
    "data.tokenizer must name the tokenizer": (lambda at: nanogpt(at, IDS), {"tokenizer": None}),
    "both token files.*input.txt": (lambda at: beside(nanogpt(at, IDS), "input.txt", b"text").parent, {}),
    "both token files.*big.py": (lambda at: beside(npy(at, IDS[:20]), "big.py", b"print()" * 9).parent, {}),
    "the id 300, beyond": (lambda at: nanogpt(at, [300] * 99), {}),
    "is compressed": (lambda at: beside(at.with_suffix(".bin.gz"), "a.bin.gz", gzip.compress(b"12")), {}),
    "token_dtype is for files of tokens": (lambda at: beside(at, "a", TEXT.encode()), {"token_dtype": "uint16"}),
    "text_field is for files of text": (lambda at: nanogpt(at, IDS), {"text_field": "content"}),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_files_are_named(tmp_path, words):
    write, keys = BAD[words]
    made = corpus(write(tmp_path / "a"), **keys)
    with pytest.raises(InputError, match=words):
        made.require_ids_below(made.tokenizer.size)
        made.dataset("train")


def test_a_classifier_refuses_token_files(tmp_path):
    with pytest.raises(InputError, match="holds token ids"):
        corpus(nanogpt(tmp_path / "a", IDS), "labelled").dataset("train")


def test_opening_100_gb_reads_a_few_megabytes(tmp_path, monkeypatch):
    os.truncate(path := nanogpt(tmp_path / "a", IDS), 10**11)
    counts, read = [], token_files._read
    monkeypatch.setattr(token_files, "_read", lambda file, i, j: counts.append(j - i) or read(file, i, j))
    (made := corpus(path)).require_ids_below(256)
    windows = made.dataset("train")
    assert "50,000,000,000 in 3,124,998,975 sequences" in made.describe()["tokens"]
    assert windows[1].tolist() == IDS[16:33].tolist() and not windows[-1].any()
    assert sum(counts) == 1 << 20


def survey_little(_):
    token_files.SURVEYED, token_files._BLOCKS, token_files._BLOCK = 0, 2, 4


@pytest.mark.parametrize(
    ("layout", "window", "step"),
    [
        ({"sharding.stage": 3}, 16, 2),
        pytest.param({"pipeline.stages": 2, "data.workers": 1}, 16, 2, marks=pytest.mark.slow),
        ({"eval.every": 3}, 219, 3),
    ],
    ids=["stage 3", "a pipeline and a worker", "evaluation"],
)
def test_an_id_that_shows_only_in_training_loses_no_update(tmp_path, layout, window, step):
    ids, sound = IDS[: 220 * 16 + 1].astype(np.uint16), tmp_path / "sound"
    ids[window * 16 + 5] = 999
    keys = keys_of(nanogpt(tmp_path / "a", ids)) | {"data.shuffle": False} | layout
    error = go(2, tmp_path / "run", keys, survey_little)
    assert isinstance(error, BadSample) and f"a.bin: token {window * 16 + 6:,} has the id 999" in str(error)
    assert names(tmp_path / "run") == [f"step-{step}"]
    nanogpt(tmp_path / "a", IDS[: len(ids)])
    go_each(2, [(tmp_path / "run", keys), (sound, keys)], survey_little)
    torch.testing.assert_close(saved(tmp_path / "run"), saved(sound), rtol=0, atol=0)


@pytest.mark.parametrize("path", ["web", "web.idx", ".", "**/*"])
def test_megatrons_cache_folder_is_not_taken_for_data(tmp_path, path):
    megatron(tmp_path / "web", range(200))
    indices = f"web/cache/GPTDataset_indices/{'0' * 32}-GPTDataset-train"
    (tmp_path / indices).parent.mkdir(parents=True)
    (tmp_path / f"{indices}-description.txt").write_text("{}")
    np.save(tmp_path / f"{indices}-shuffle_index.npy", np.arange(99))
    expected = corpus(tmp_path / "web.bin").dataset("train")
    np.testing.assert_array_equal(corpus(tmp_path / path).dataset("train"), expected)


def test_a_folder_of_text_beside_megatrons_files_is_still_read(tmp_path):
    megatron(tmp_path / "web", range(200))
    (tmp_path / "web").mkdir()
    (tmp_path / "web/a.txt").write_text(TEXT)
    assert corpus(tmp_path / "web").describe()["read"] == "a.txt, as text"
    assert corpus(tmp_path / "web.idx").describe()["read"].startswith("web.bin")
