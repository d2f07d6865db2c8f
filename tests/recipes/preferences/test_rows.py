"""Every form and file format gives the same preferences, and bad rows are named."""

import pickle
import re

import pytest

from gacc.launcher.errors import InputError
from gacc.recipes.data.corpora import pair_corpus, verdict_corpus
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import Data
from tests.recipes.data.chat.corpora import corpus_of, stretches, text_of
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.data.chat.test_forms import save
from tests.recipes.samples import write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
PROMPTS = [[SYSTEM, user('a, "red"\nfox')], [user("the\nhill")]]
REPLIES = [("runs\né", "[sits]"), ("42", "{no}")]
ROWS = [(prompt, *map(assistant, replies)) for prompt, replies in zip(PROMPTS, REPLIES, strict=True)]


def gpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}.get(turn["role"], "system"), "value": turn["content"]}


def texts(field):
    return [
        {"system": "Be brief." * (len(prompt) - 1), field: prompt[-1]["content"], "chosen": a, "rejected": b}
        for prompt, (a, b) in zip(PROMPTS, REPLIES, strict=True)
    ]


PAIRS = {
    "turns": [{"prompt": prompt, "chosen": [a], "rejected": [b]} for prompt, a, b in ROWS],
    "texts": texts("prompt"),
    "questions": texts("Question"),
    "turns and texts": [{"prompt": prompt, "chosen": a["content"], "rejected": b["content"]} for prompt, a, b in ROWS],
    "whole": [{"chosen": [*prompt, a], "rejected": [*prompt, b]} for prompt, a, b in ROWS],
    "whole, with copies": [
        {"prompt": prompt[-1]["content"], "chosen": [*prompt, a], "rejected": [*prompt, b], "messages": [*prompt, a]}
        | {"score_chosen": 8.0}
        for prompt, a, b in ROWS
    ],
    "sharegpt": [{"conversations": [*map(gpt, p)], "chosen": gpt(a), "rejected": gpt(b)} for p, a, b in ROWS],
    "alpaca": [
        row | dict(zip(("instruction", "input"), row["instruction"].split("\n"), strict=True))
        for row in texts("instruction")
    ],
}
LABELS = True, False
VERDICTS = {
    "turns": [{"prompt": p, "completion": [a], "label": x} for (p, a, _), x in zip(ROWS, LABELS, strict=True)],
    "messages": [{"messages": [*p, a], "label": int(x)} for (p, a, _), x in zip(ROWS, LABELS, strict=True)],
    "sharegpt": [
        {"kto_tag": x, "conversations": [*map(gpt, [*p, a])]} for (p, a, _), x in zip(ROWS, LABELS, strict=True)
    ],
    "alpaca": [
        {"system": row["system"], "instruction": row["instruction"], "output": row["chosen"], "Label": x}
        for row, x in zip(texts("instruction"), ("TRUE", "False "), strict=True)
    ],
}
GOOD = {"prompt": "red", "chosen": "fox", "rejected": "bird"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("model"), TEMPLATES["chatml"])
    (folder / "config.json").write_text("{}")
    return folder


def opened(make, model, path, **keys):
    data = Data(**{"path": str(path), "eval_path": str(path), "seq_len": 512, **keys})
    return make(data, None, Pretrained(str(model), None))


def contents(replies):
    return [[chat.content() for chat in reply] for reply in replies]


@pytest.mark.parametrize("ending", [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow"])
def test_each_side_is_what_sft_would_train(model, tmp_path, ending):
    alone = [{"prompt": prompt, "completion": [side]} for prompt, *sides in ROWS for side in sides]
    wanted = contents([chat] for chat in corpus_of(model, write_rows(tmp_path / "sft.jsonl", alone)).samples("train"))
    for index, (name, rows) in enumerate(PAIRS.items()):
        save(path := tmp_path / f"pairs-{index}{ending}", rows)
        pairs = pickle.loads(pickle.dumps(opened(pair_corpus, model, path).dataset("train")))
        assert contents(side for pair in pairs for side in pair) == wanted, name
    for index, (name, rows) in enumerate(VERDICTS.items()):
        save(path := tmp_path / f"replies-{index}{ending}", rows)
        replies, labels = zip(*opened(verdict_corpus, model, path).dataset("train"), strict=True)
        assert (contents(replies), labels) == (wanted[::2], LABELS), name


def test_earlier_replies_are_only_context(model, tmp_path):
    start = [user("a"), assistant("red"), user("the")]
    row = {"chosen": [*start, assistant("fox")], "rejected": [*start, assistant("bird"), user("a"), assistant("hill")]}
    corpus = opened(pair_corpus, model, write_rows(tmp_path / "pairs.jsonl", [row]))
    found = [stretches(corpus, chat) for (chat,) in corpus.samples("train")[0]]
    assert found == [["fox<|im_end|>"], ["bird<|im_end|>", "hill<|im_end|>"]]
    rows = [{"messages": row["chosen"], "good": True}]
    corpus = opened(verdict_corpus, model, write_rows(tmp_path / "replies.jsonl", rows), label_field="good")
    assert stretches(corpus, *corpus.samples("train")[0].reply) == ["fox<|im_end|>"]


def test_pairs_that_teach_nothing_are_counted_and_left_out(model, tmp_path):
    long = "red " * 40
    rows = [GOOD, GOOD | {"rejected": "fox"}, {"chosen": WHOLE, "rejected": WHOLE}, GOOD | {"prompt": long}]
    rows += [GOOD | {"chosen": long + "fox", "rejected": long + "bird"}, GOOD | {"rejected": long}]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    corpus = opened(pair_corpus, model, path, seq_len=40)
    lines = corpus.describe()
    assert len(corpus.samples("train")) == 2
    assert lines["pairs left out"] == (
        f"2 whose replies are equal (first: {path}, line 2); 1 whose replies are equal once cut (first: {path}, line 5)"
    )
    assert f"1 dropped, with nothing to learn before the cut (first: {path}, line 4)" in lines["overlong"]
    assert "line 5" not in lines["overlong"] and not re.search(r"\b2 cut", lines["overlong"])
    assert re.search(r"\(chosen\)\n.*red.*\n\[\[fox<\|im_end\|>]]\n.*\(rejected\).*\[\[bird", lines["example"], re.S)
    with pytest.raises(InputError, match=r"line 4: the conversation has \d+ tokens"):
        opened(pair_corpus, model, path, seq_len=40, overlong="error").dataset("train")


def test_no_held_out_prompt_is_trained_on(model, tmp_path):
    rows = [GOOD | {"prompt": f"red {index % 40}", "chosen": f"fox {index}"} for index in range(120)]
    corpus = opened(pair_corpus, model, write_rows(tmp_path / "pairs.jsonl", rows), eval_path=None)
    train, held_out = (
        [text_of(corpus, chat.ids[: chat.prompt_length()].tolist()) for (chat,), _ in corpus.samples(split)]
        for split in ("train", "eval")
    )
    assert (len(train), len(held_out)) == (114, 6) and set(train).isdisjoint(held_out)


WHOLE = [user("a"), assistant("b")]
REPLY = {"prompt": "red", "completion": "fox", "label": True}


@pytest.mark.parametrize(
    ("make", "row", "words"),
    [
        (pair_corpus, {"messages": WHOLE}, "no pair of replies .* use \\+recipe=sft"),
        (pair_corpus, {"chosen": WHOLE, "rejected": [user("c"), assistant("b")]}, "different prompts, from turn 1"),
        (pair_corpus, {"chosen": WHOLE, "rejected": "c"}, "different prompts"),
        (pair_corpus, GOOD | {"chosen": WHOLE, "rejected": [user("a"), assistant("c")]}, "`prompt` is not the prompt"),
        (pair_corpus, {"chosen": "Human: a Assistant: b", "rejected": "Human: a Assistant: c"}, "it has no prompt"),
        (pair_corpus, {"chosen": [user("a")], "rejected": WHOLE}, "`chosen` has no assistant turn"),
        (pair_corpus, GOOD | {"rejected": None}, "`rejected` is null or empty"),
        (pair_corpus, GOOD | {"chosen": ["a", "b"]}, "not text"),
        (verdict_corpus, REPLY | {"label": "maths"}, "label is 'maths', which is no truth value"),
        (verdict_corpus, REPLY | {"label": 0.5}, "label is 0.5, which is no truth value"),
        (verdict_corpus, REPLY | {"label": None}, "label is null"),
        (verdict_corpus, {"messages": WHOLE}, "no `label` .* use \\+recipe=sft"),
        (verdict_corpus, GOOD, "no `label` .* use \\+recipe=dpo"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(model, tmp_path, make, row, words):
    path = write_rows(tmp_path / "rows.jsonl", [GOOD if make is pair_corpus else REPLY, row])
    with pytest.raises(InputError, match=f"^{path}, line 2: .*{words}"):
        opened(make, model, path).dataset("train")


def test_data_that_teaches_nothing_as_a_whole_is_named(model, tmp_path):
    good, bad = (write_rows(tmp_path / f"{x}.jsonl", [REPLY | {"label": x}] * 3) for x in LABELS)
    with pytest.raises(InputError, match=f"{good}: all the 3 replies to train on have the label true"):
        opened(verdict_corpus, model, good).dataset("train")
    mix = {"good": {"path": good, "eval_path": good}, "bad": {"path": bad, "eval_path": bad}}
    assert len(verdict_corpus(Data(mix=mix), None, Pretrained(str(model), None)).dataset("train")) == 6
    with pytest.raises(InputError, match="the two replies of every pair are equal"):
        opened(pair_corpus, model, write_rows(tmp_path / "equal.jsonl", [GOOD | {"chosen": "bird"}])).dataset("train")
    with pytest.raises(InputError, match=r"For pairs of replies, use \+recipe=dpo"):
        corpus_of(model, write_rows(tmp_path / "pairs.jsonl", [GOOD])).dataset("train")


def test_a_class_label_goes_by_its_name(model, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([REPLY | {"label": 0}, REPLY | {"label": 1}])
    rows.cast_column("label", datasets.ClassLabel(names=["good", "bad"])).save_to_disk(tmp_path / "rows")
    (path,) = (tmp_path / "rows").glob("*.arrow")
    assert [label for _, label in opened(verdict_corpus, model, path).dataset("train")] == [True, False]
