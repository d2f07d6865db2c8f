"""Every form and file format gives the same conversations, and bad rows are named."""

import csv
import gzip
import json
import pickle
from datetime import datetime

import pytest

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat import preprocessor, store
from gacc.recipes.data.corpora import text_corpus
from gacc.recipes.settings import Data
from tests.recipes.data.chat.corpora import corpus_of, stretches
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.samples import write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = [[SYSTEM, user('a, "red"\nfox'), assistant("runs\né")], [user("the\nhill"), assistant("42")]]
FORMS = {
    "messages": [{"id": 1, "prompt": "unused", "messages": chat} for chat in CHATS],
    "sharegpt": [
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": 'a, "red"\nfox'}, {"from": "gpt", "value": "runs\né"}],
        },
        {"system": "", "conversations": [{"from": "Human", "value": "the\nhill"}, {"from": "GPT", "value": "42"}]},
    ],
    "texts": [
        {"system": "Be brief.", "prompt": 'a, "red"\nfox', "completion": "runs\né"},
        {"system": None, "prompt": "the\nhill", "completion": "42"},
    ],
    "lists": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in CHATS],
    "alpaca": [
        {"Instruction": 'a, "red"', "Input": "fox", "Output": "runs\né", "System": "Be brief."},
        {"Instruction": "the\nhill", "Input": "", "Output": "42", "System": ""},
    ],
}
GOOD = {"messages": CHATS[1]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("model"), TEMPLATES["chatml"])
    return folder


def save(path, rows):
    if path.suffix == ".parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        pa, feather = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.feather")
        feather.write_feather(pa.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):  # The writer spells a list as Python does, like pandas.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), encoding="utf-16")
    else:
        path.write_bytes(gzip.compress("\r\n".join(map(json.dumps, rows)).encode()))
    return path


@pytest.mark.parametrize("ending", ["jsonl.gz", "json", "parquet", "arrow", "csv", "tsv"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_format_gives_the_same_samples(model, form, ending, tmp_path):
    clean = corpus_of(model, write_rows(tmp_path / "clean.jsonl", [{"messages": chat} for chat in CHATS]))
    corpus = corpus_of(model, save(tmp_path / f"rows.{ending}", FORMS[form]))
    assert [stretches(corpus, chat) for chat in corpus.dataset("train")] == [
        ["runs\né<|im_end|>"],
        ["42<|im_end|>"],
    ]
    assert corpus.fingerprint() == clean.fingerprint()


def test_calls_are_the_same_from_parquet_and_sharegpt(model, tmp_path):
    functions = [{"name": "look", "arguments": {"at": "x"}}, {"name": "wait", "arguments": {"for": 2}}]
    tools, result = [{"name": "look"}], {"role": "tool", "content": "red"}
    rows = [
        {"messages": [user("a"), assistant(None, tool_calls=[{"function": each}]), result], "tools": tools}
        for each in functions
    ]
    turns = [[("human", "a"), ("function_call", json.dumps(each)), ("observation", "red")] for each in functions]
    shared = [
        {"conversations": [{"from": a, "value": b} for a, b in each], "tools": json.dumps(tools)} for each in turns
    ]
    files = save(tmp_path / "a.json", rows), save(tmp_path / "b.parquet", rows), save(tmp_path / "c.json", shared)
    assert len({corpus_of(model, file).fingerprint() for file in files}) == 1


def test_history_is_learnt_and_a_prompt_is_not(model, tmp_path):
    rows = [
        {"instruction": "a", "output": 7, "history": [["the", "hill"]]},
        {"prompt": [user("the"), assistant("hill"), user("a")], "completion": [assistant("7")]},
    ]
    corpus = corpus_of(model, write_rows(tmp_path / "a.jsonl", rows))
    first, second = corpus.dataset("train")
    assert first.ids.tolist() == second.ids.tolist()
    assert (stretches(corpus, first), stretches(corpus, second)) == (["hill<|im_end|>", "7<|im_end|>"], ["7<|im_end|>"])


def test_text_field_names_the_messages(model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"chosen": CHATS[1], "messages": CHATS[0]}])
    corpus = corpus_of(model, path, text_field="chosen")
    assert stretches(corpus, corpus.dataset("train")[0]) == ["42<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [user("a"), {"role": "narrator", "content": "b"}]}, "turn 2 has the unknown role 'narrator'"),
        ({"messages": [{"content": "b"}]}, "turn 1 has no role"),
        ({"messages": [user("a")]}, "nothing to learn, since it has no assistant turn"),
        ({"messages": [user("a"), assistant("b", weight=0)]}, "nothing to learn, since each .* weight 0"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "turn 2 has the weight 0.5"),
        ({"messages": [user("a"), assistant(None)]}, "turn 2 has no content"),
        ({"messages": [user([{"type": "image"}]), assistant("b")]}, "turn 1 has a part of type 'image'"),
        ({"messages": [user(["a"]), assistant("b")]}, r"content in turn 1 is \['a'\], not text"),
        ({"messages": [user("a"), assistant("\ud83d")]}, "half of a character"),
        ({"messages": [user("a"), assistant("", tool_calls=["f"])]}, "tool call that is not an object"),
        ({"messages": ["a"]}, "turn 1 is 'a', not an object"),
        ({"messages": "hello"}, "its messages is 'hello', not a list"),
        ({"messages": []}, "null or empty"),
        ({"messages": [user("a"), assistant("b")] * 1001}, "2,002 turns, and the limit is 2,000"),
        ({"text": "hello"}, "there is no conversation in the fields text"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history is not a list of"),
    ],
)
def test_a_bad_row_is_named_with_its_line(model, row, words, tmp_path):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{words}"):
        corpus_of(model, write_rows(tmp_path / "a.jsonl", [GOOD, row])).dataset("train")


def test_plain_text_and_an_empty_file_are_refused(model, tmp_path):
    (tmp_path / "a.txt").write_text("Once upon a time")
    (tmp_path / "a.jsonl").write_text("\n")
    for name, words in ("a.txt", "is plain text, which holds no conversations"), ("a.jsonl", "is empty"):
        with pytest.raises(InputError, match=words):
            corpus_of(model, tmp_path / name).dataset("train")


def test_overlong_conversations_are_counted(model, tmp_path):
    long = "fox " * 50
    rows = [GOOD, {"messages": [user("a"), assistant(long)]}, *[{"messages": [user(long), assistant("a")]}] * 2]
    path = write_rows(tmp_path / "a.jsonl", rows)
    corpus = corpus_of(model, path, seq_len=48)
    assert [len(chat.ids) == 48 for chat in corpus.dataset("train")] == [False, True]
    assert corpus.describe()["overlong"] == (
        f"above 48 tokens: 1 cut (first: {path}, line 2); "
        f"2 dropped, with nothing to learn before the cut (first: {path}, line 3)"
    )
    corpus = corpus_of(model, path, seq_len=48, overlong="drop")
    assert len(corpus.dataset("train")) == 1 and "3 dropped" in corpus.describe()["overlong"]
    with pytest.raises(InputError, match=r"line 2: the conversation has \d+ tokens, and data\.seq_len=48"):
        corpus_of(model, path, seq_len=48, overlong="error").dataset("train")
    with pytest.raises(InputError, match="all its 4 conversations are dropped"):
        corpus_of(model, path, seq_len=4).dataset("train")


def test_the_description_marks_the_trained_tokens_and_gives_their_share(model, tmp_path):
    corpus = corpus_of(model, write_rows(tmp_path / "a.jsonl", [GOOD]))
    lines, (chat,) = corpus.describe(), corpus.dataset("train")
    assert lines["example"].endswith("<|im_start|>assistant\\n\n[[42<|im_end|>]]\n\\n")
    assert lines["tokens"].startswith(f"{len(chat.ids)}, of which {3 / len(chat.ids):.1%} are trained")


def test_conversations_are_prepared_once_and_workers_map_them_again(model, tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [GOOD] * 500)
    chats = corpus_of(model, path).dataset("train")
    monkeypatch.setattr(store, "prepare", None)
    assert len(corpus_of(model, path).dataset("train")) == 500
    assert chats[499].trained.tolist() == pickle.loads(sent := pickle.dumps(chats))[499].trained.tolist()
    assert len(sent) < 1000


def test_a_run_keeps_its_template_and_its_date(model, tmp_path, monkeypatch):
    path, own, run = write_rows(tmp_path / "a.jsonl", [GOOD]), tmp_path / "own.jinja", tmp_path / "run"

    def ids(**keys):
        return corpus_of(model, path, run, **keys).dataset("train")[0].ids.tolist()

    own.write_text(TEMPLATES["llama3"])
    first = ids(chat_template=str(own))
    assert ids() != first and ids(chat_template=str(own)) == first  # With no checkpoint, nothing is fixed yet.
    (run / "checkpoints/step-1").mkdir(parents=True)
    monkeypatch.setattr(preprocessor, "datetime", type("Later", (datetime,), {"now": lambda: datetime(2099, 1, 1)}))
    assert ids() == ids(chat_template=str(own)) == first
    assert corpus_of(model, path, chat_template=str(own)).dataset("train")[0].ids.tolist() != first
    own.write_text(TEMPLATES["gemma"])
    with pytest.raises(InputError, match=r"is not the template that .* was trained with"):
        ids(chat_template=str(own))
    own.unlink()
    assert ids(chat_template=str(own)) == first


@pytest.mark.parametrize(
    "keys",
    [
        {"train_on": "all"},
        {"overlong": "drop"},
        {"packing": False},
        {"chat_template": "a"},
        {"template_args": {"a": 1}},
        {"ignore_fields": ["a"]},
    ],
)
def test_other_tasks_refuse_the_keys_of_conversations(keys):
    with pytest.raises(InputError, match=rf"data\.{next(iter(keys))} is for conversations"):
        text_corpus(Data(**keys), "causal")
