"""Where a class builds what `tokenizer.json` has, or there is none, gacc feeds the ids that `AutoTokenizer` gives."""

import json

import pytest
from tokenizers import pre_tokenizers

from gacc.launcher.errors import InputError
from gacc.recipes.data.tokenizers import loading
from tests.recipes.data.corpora import corpus, jsonl, saved
from tests.recipes.samples import WORDS, edit_json, write_tokenizer

transformers = pytest.importorskip("transformers")

SAMPLE = "Café cafe 文字 [E1] film[E1]s [SEP] <|endoftext|>"
PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "café",
    "cafe",
    "Café",
    "文",
    "字",
    "文字",
    "film",
    "s",
    "[",
    "]",
]


def stream(folder, texts, style="causal"):
    path = saved(folder, "rows.jsonl", jsonl([(text, 0) for text in texts]))
    made = corpus(path, style, tokenizer=str(folder), seq_len=3, eval_path=str(path))
    return " ".join(map(made.tokenizer.backend.id_to_token, made.dataset("train").store.tokens))


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({}, "a film [END] it [END] [CLS] was"),
        ({"first": "[CLS]"}, "[CLS] a film [END] [CLS] it [END] [CLS] was"),
        ({"first": "[CLS]", "last": "[END]"}, "[CLS] a film [END] [CLS] it [END] [CLS] was [END]"),
    ],
)
def test_each_document_has_its_first_and_end_token_once(tmp_path, ends, expected):
    write_tokenizer(tmp_path, **ends)
    assert stream(tmp_path, ["a film", "it [END]\n", "[CLS] was"]) == expected


def test_a_long_document_has_one_first_token(tmp_path):
    write_tokenizer(tmp_path, first="[CLS]")
    assert stream(tmp_path, ["a film " * 9000]).split() == ["[CLS]", *["a", "film"] * 9000]


def test_an_added_special_token_is_one_token_for_a_masked_model(tmp_path):
    write_tokenizer(tmp_path, "[CLS]", "[SEP]", added=["[E1]"])
    assert stream(tmp_path, ["a [E1] film", "it"], "masked") == "a [E1] film [SEP] it"
    assert len(WORDS) not in loading.load(str(tmp_path), "key").ordinary_ids


def assert_agrees(folder):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), loading.load(str(folder), "key")
    ids = [*ours.frame[0], *ours.encode([SAMPLE], ours.splits_special)[0], *ours.frame[1]]
    assert (ids, ours.size, ours.pad_id) == (theirs(SAMPLE).input_ids, len(theirs), theirs.pad_token_id)
    ours.save(folder / "out")
    assert transformers.AutoTokenizer.from_pretrained(folder / "out")(SAMPLE).input_ids == ids


@pytest.mark.parametrize("with_json", [False, True], ids=["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strip_accents": False},
        {"tokenize_chinese_chars": False},
        {"do_lower_case": False},
        {"added": {"[E1]": 15}},
        {"added": {"[E1]": 15}, "additional_special_tokens": ["[E1]"]},
        {"added_tokens_decoder": {"15": {"content": "[E1]", "special": True, "normalized": False}}},
        {"pad_token": "[NEW]", "split_special_tokens": True},
    ],
    ids=str,
)
def test_the_settings_of_bert(tmp_path, settings, with_json):
    saved(tmp_path, "vocab.txt", "\n".join(PIECES) + "\n")
    saved(tmp_path, "config.json", '{"model_type": "bert"}')
    if with_json:
        transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    saved(tmp_path, "added_tokens.json", json.dumps(settings.get("added", {})))
    settings = {key: value for key, value in settings.items() if key != "added"}
    saved(tmp_path, "tokenizer_config.json", json.dumps(settings | {"tokenizer_class": "BertTokenizer"}))
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{}, {"add_prefix_space": True}, {"add_bos_token": True}, {"tokenizer_class": "Qwen2Tokenizer"}],
    ids=str,
)
def test_the_settings_of_byte_level_classes(tmp_path, settings):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ca", "<|endoftext|>"]
    saved(tmp_path, "vocab.json", json.dumps({token: id for id, token in enumerate(tokens)}))
    saved(tmp_path, "merges.txt", "#version: 0.2\nc a\n")
    saved(tmp_path, "tokenizer_config.json", json.dumps({"tokenizer_class": "GPT2Tokenizer"} | settings))
    assert_agrees(tmp_path)


def test_a_class_that_is_written_in_python_is_refused(tmp_path):
    saved(tmp_path, "vocab.txt", "<cls>\n<pad>\n<eos>\n<unk>\nA\n<mask>\n")
    saved(tmp_path, "tokenizer_config.json", "{}")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="EsmTokenizer")
    with pytest.raises(InputError, match="EsmTokenizer is written in Python"):
        loading.load(str(tmp_path), "key")
