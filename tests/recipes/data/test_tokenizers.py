import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, trainers

from gacc.launcher.errors import InputError
from gacc.recipes.data.sources.demo import Demo, demo_text
from gacc.recipes.data.tokenizers import loading, passages, training
from gacc.recipes.hub import hub
from tests.recipes.data.corpora import TEXT, corpus, saved
from tests.recipes.samples import WORDS, write_tokenizer

PLAIN = "Naïve café, 文字 and  two spaces.\nNext"


def stored(path, **keys):
    made = corpus(path, seq_len=1, eval_path=str(path), **keys)
    return made, made.dataset("train").store.tokens.tolist()


@pytest.mark.slow
def test_the_demo_corpus_is_the_same_in_another_process(tmp_path):
    script = (
        "from gacc.launcher.config.schema import Data; from gacc.recipes.data.corpora import text_corpus;"
        "print(*(text_corpus(Data(seq_len=32), style).fingerprint() for style in ('masked', 'causal')))"
    )
    env = os.environ | {"PYTHONHASHSEED": "123", "TOKENIZERS_PARALLELISM": "true", "GACC_CACHE": str(tmp_path)}
    other = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    masked, causal = (corpus(None, style, tokenizer=None, seq_len=32) for style in ("masked", "causal"))
    assert other.split() == [masked.fingerprint(), causal.fingerprint()]
    train, held_out = ({row.tobytes() for row in masked.dataset(split)} for split in ("train", "eval"))
    assert len(train) > 2000 and len(held_out) > 100 and len(train & held_out) < len(held_out) / 100
    assert "demo text" in masked.describe()["text"]


@pytest.mark.parametrize("style", ["masked", "causal"])
def test_tied_merges_break_the_same_way_every_time(tmp_path, style):
    path = saved(tmp_path, "a.txt", " ".join(a + b + c for a in "abcdefghijkl" for b in "mnopqrst" for c in "uvwxyz01"))
    made = [corpus(path, style, tokenizer=None, vocab_size=400, cache_dir=str(tmp_path / n)).tokenizer for n in "abcd"]
    assert made[0].size == 400 and len({tokenizer.digest for tokenizer in made}) == 1


def test_the_training_sample_is_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(training, "MAX_SAMPLED_CHARACTERS", 50_000)
    (texts, characters), whole = training.sample(Demo()), demo_text()
    assert 20_000 < sum(map(len, texts)) <= 50_000 and characters == len(whole)
    assert whole.index(texts[-1]) > 0.8 * len(whole)


def test_bytes_are_their_own_ids(tmp_path):
    causal, masked = (corpus(None, style).tokenizer for style in ("causal", "masked"))
    assert (causal.size, causal.eos_id, causal.mask_id, masked.size, masked.mask_id) == (256, None, None, 261, 260)
    assert masked.ordinary_ids.tolist() == list(range(256))
    text = "".join(map(chr, range(0x800))) + "文😀"
    assert causal.backend.encode(text).ids == causal.encode([text])[0].tolist() == list(text.encode())
    masked.save(tmp_path)
    assert loading.load(str(tmp_path), "key").is_bytes


@pytest.mark.parametrize(
    "text", [TEXT * 9, "文字。\n" * 9000, "a  b \n\n c\t" * 2000], ids=["prose", "lines", "spaces"]
)
def test_a_long_document_has_the_tokens_of_the_whole(tmp_path, text):
    text = text.strip() + "\n"
    made, ids = stored(saved(tmp_path, "a.txt", text), tokenizer=None)
    assert len(list(passages.passages([text]))) > 3
    assert ids == made.tokenizer.backend.encode(text).ids


def test_so_has_it_with_a_tokenizer_that_adds_a_space_and_truncates(tmp_path):
    text, backend = "one two three " * 2000 + "end\n", tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(text.split(" "), trainers.BpeTrainer(show_progress=False))
    expected = backend.encode(text).ids
    backend.enable_truncation(8)
    path = saved(tmp_path, "mine.json", backend.to_str().encode("utf-8-sig"))
    assert stored(saved(tmp_path, "a.txt", text), tokenizer=str(path))[1] == expected


def test_cuts_depend_only_on_the_text():
    text = TEXT * 100 + "x" * 600_000 + TEXT * 100
    whole = list(passages.passages([text]))
    assert whole == list(passages.passages(text[i : i + 9973] for i in range(0, len(text), 9973)))
    assert "".join(whole) == text and max(map(len, whole)) == passages.LONGEST


def test_added_tokens_go_into_a_copy(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ 1 }}")
    before = loading.load(str(tmp_path), "key")
    tokens = [tokenizers.AddedToken(text, special=True) for text in ("[END]", "<|im_start|>", "<|im_end|>")]
    after = before.with_added(tokens)
    assert (before.size, after.size) == (len(WORDS), len(WORDS) + 2)
    assert after.encode(["<|im_end|><|im_start|>"])[0].tolist() == [len(WORDS) + 1, len(WORDS)]
    assert (after.named_tokens, after.chat_templates) == (before.named_tokens, {"default": "{{ 1 }}"})
    assert after.with_added(tokens) is after


def test_folders_that_cannot_serve(tmp_path):
    corpus(None).tokenizer.save(tmp_path / "causal")
    saved(tmp_path, "broken/tokenizer.json", "{")
    causes = {"causal": "no mask token", "broken": "cannot read", "": "has no tokenizer.json", "gone": "neither"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            corpus(saved(tmp_path, "a.txt", TEXT), "masked", tokenizer=str(tmp_path / name)).dataset("train")


@pytest.mark.slow
@pytest.mark.parametrize("style", ["masked", "causal"])
@pytest.mark.parametrize("name", [None, "bytes"])
def test_transformers_loads_the_tokenizers_that_gacc_makes(tmp_path, style, name):
    transformers = pytest.importorskip("transformers")
    ours = corpus(saved(tmp_path, "a.txt", TEXT), style, tokenizer=name).tokenizer
    ours.save(tmp_path / "out")
    (transformers.BertConfig if style == "masked" else transformers.GPT2Config)().save_pretrained(tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    before, after = ours.frame
    assert theirs(PLAIN).input_ids == [*before, *ours.encode([PLAIN])[0], *after]
    assert (len(theirs), theirs.mask_token_id, theirs.eos_token_id) == (ours.size, ours.mask_id, ours.eos_id)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "distilbert/distilgpt2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_hub_tokenizers_agree_with_transformers(tmp_path, name):
    transformers = pytest.importorskip("transformers")
    theirs, text = transformers.AutoTokenizer.from_pretrained(name), demo_text()[:100_000].strip() + "\n"
    made, ids = stored(saved(tmp_path, "a.txt", text), tokenizer=None, pretrained=name)
    ours = made.tokenizer
    assert ids == theirs(text).input_ids
    for role in ("mask", "cls", "sep", "eos", "pad"):
        assert getattr(ours, f"{role}_id") == getattr(theirs, f"{role}_token_id")
    assert not np.isin(theirs.all_special_ids, ours.ordinary_ids).any()
    ours.save(tmp_path / "out")
    expected = theirs(PLAIN).input_ids
    assert [*ours.frame[0], *ours.encode([PLAIN])[0], *ours.frame[1]] == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(PLAIN).input_ids == expected

    older = ["tokenizer_config.json", "vocab.txt", "vocab.json", "merges.txt"]
    for file in (hub.fetch(name, older, "key") / each for each in older):
        if file.exists():
            saved(tmp_path / "older", file.name, file.read_bytes())
    if "xlm" not in name:
        assert loading.load(str(tmp_path / "older"), "key").backend.encode(PLAIN).ids == expected
