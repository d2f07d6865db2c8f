"""Pairs get the ids and token types that `AutoTokenizer` gives."""

import itertools
import json

import pytest
from tokenizers import Tokenizer, processors

from gacc.launcher.errors import InputError
from tests.recipes.data.corpora import corpus, jsonl, saved, table
from tests.recipes.samples import FILLER, GOOD, WORDS, write_tokenizer

transformers = pytest.importorskip("transformers")

HEADER = ("text", "other", "label")
ROWS = [
    (" ".join(FILLER[:first]), " ".join((GOOD * 3)[:second]), first % 2)
    for first, second in itertools.product(range(11), range(13))
    if first + second
]


def paired(path, **keys):
    return corpus(path, "labelled", **{"pair_field": "other", "eval_path": str(path)} | keys)


def write_roberta(folder):
    write_tokenizer(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.save(str(folder / "tokenizer.json"))


def write_bert(folder):
    saved(folder, "vocab.txt", "\n".join(WORDS))
    saved(folder, "tokenizer_config.json", json.dumps({"tokenizer_class": "BertTokenizer"}))


def write_gpt2(folder):
    letters = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz"]
    saved(folder, "vocab.json", json.dumps({letter: id for id, letter in enumerate(letters)}))
    saved(folder, "merges.txt", "#version: 0.2\n")
    saved(folder, "tokenizer_config.json", json.dumps({"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}))


@pytest.mark.parametrize("kind", [write_bert, write_roberta, write_gpt2, write_tokenizer, "bytes", None])
def test_ids_and_types_are_those_of_transformers(tmp_path, kind):
    path, folder = saved(tmp_path, "a.jsonl", jsonl(ROWS, HEADER)), tmp_path / "tokenizer"
    if callable(kind):
        kind(folder)
    else:
        paired(path, tokenizer=kind).tokenizer.save(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    first, second, _ = map(list, zip(*ROWS, strict=True))
    for seq_len in 6, 7, 12, 13, 64:
        rows = paired(path, tokenizer=str(folder) if callable(kind) else kind, seq_len=seq_len).dataset("train")
        expected = theirs(first, second, truncation=True, max_length=seq_len, return_token_type_ids=True)
        assert [ids.tolist() for ids, _, _ in rows] == expected.input_ids
        assert [types.tolist() for _, _, types in rows] == expected.token_type_ids


def test_a_trained_tokenizer_learns_the_second_text(tmp_path):
    path = saved(tmp_path, "a.csv", table([("a b", "zebra", 0), ("b a", "zebra", 1)], header=HEADER))
    assert paired(path, tokenizer=None).tokenizer.backend.token_to_id("zebra") is not None
    assert paired(path, tokenizer=None, pair_field=None).tokenizer.backend.token_to_id("zebra") is None


def test_a_pair_takes_its_label_from_a_partition_and_an_empty_text_is_pointed_out(tmp_path):
    for label in "no", "yes":
        saved(tmp_path, f"label={label}/a.csv", "Other,text\nb,a\n,c\n")
    made = paired(tmp_path)
    assert [(ids[1], len(ids), label) for ids, label, _ in made.dataset("train")][1:3] == [(99, 4, 0), (97, 5, 1)]
    assert made.describe()["check"] == "one of the two texts is empty in 2 of the pairs"


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (("a", None, 0), {}, "line 2: the field 'other' holds null, not text.*data.pair_field"),
        (("", " ", 0), {}, "line 2: the row has a label and no text"),
        (("a", "b", 0), {"pair_field": "second"}, "line 1: there is no field 'second'.*data.pair_field"),
        (("a", "b", 0), {"pair_field": "Text"}, "data.pair_field and data.text_field both name"),
        (("a", "b", 0), {"pair_field": "label"}, "data.pair_field and data.label_field both name"),
        (("a", "b", 0), {"seq_len": 4}, "data.seq_len=4 leaves no room.*Use 5 or more"),
    ],
)
def test_bad_pairs(tmp_path, row, keys, message):
    with pytest.raises(InputError, match=message):
        paired(saved(tmp_path, "a.jsonl", jsonl([("a", "b", 1), row], HEADER)), **keys).describe()


@pytest.mark.parametrize("style", ["causal", "masked"])
def test_a_language_model_refuses_pairs(style):
    with pytest.raises(InputError, match=r"data\.pair_field is set.*recipe=classify"):
        corpus(None, style, pair_field="other")
