"""Nothing that is held out is trained on: not as a copy, and not through another source of a mix."""

import pickle
import random
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gacc.launcher.errors import InputError
from gacc.recipes.data.corpora import chat_corpus, text_corpus
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import Data
from tests.recipes.data.chat.corpora import corpus_of
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.data.corpora import corpus, saved
from tests.recipes.data.token_writers import megatron
from tests.recipes.samples import write_rows

END = 0


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """A tokenizer that reads each number as that id. Documents of their own numbers show where every token went."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = {"<|endoftext|>": END, "[CLS]": 1, "[SEP]": 2, "[MASK]": 3, "[UNK]": 4}
    tokenizer = Tokenizer(models.WordLevel(special | {str(id): id for id in range(5, 4100)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(path := str(tmp_path_factory.mktemp("numbers") / "tokenizer.json"))
    return path


def document(number, length):
    return list(range(100 * (number + 1), 100 * (number + 1) + length))


def write_documents(path, documents):
    return write_rows(path, [{"text": " ".join(map(str, ids))} for ids in documents])


def predicted(windows):
    """How often each number is predicted. A masked sequence starts with [CLS], and a causal one with its context."""
    return Counter(id for window in windows or () for id in window[1:].tolist() if id >= 100)


def five_times(rows):
    return random.Random(0).sample(rows * 5, 5 * len(rows))


def chats(numbers):
    return [{"messages": [user(f"Say {number}."), assistant(str(number))]} for number in numbers]


def ids_of(chats):
    return Counter(tuple(chat.ids.tolist()) for chat in chats)


@pytest.mark.parametrize("pair", [None, "second"])
def test_all_copies_of_a_labelled_row_are_on_one_side(tmp_path, pair):
    texts = five_times([f"text {number}" for number in range(20)])
    rows = [{"text": text, "second": "more", "label": place % 2} for place, text in enumerate(texts)]
    made = corpus(write_rows(tmp_path / "rows.jsonl", rows), "labelled", pair_field=pair, seq_len=32)
    train, held = (Counter(tuple(row[0].tolist()) for row in made.dataset(split)) for split in ("train", "eval"))
    assert (list(train.values()), list(held.values())) == ([5] * 19, [5]) and not train & held


def test_all_copies_of_a_conversation_are_on_one_side(tmp_path):
    write_tokenizer(tmp_path, TEMPLATES["chatml"])
    made = corpus_of(tmp_path, write_rows(tmp_path / "a.jsonl", five_times(chats(range(20)))), eval_path=None)
    train, held = ids_of(made.samples("train")), ids_of(made.samples("eval"))
    assert (list(train.values()), list(held.values())) == ([5] * 19, [5]) and not train & held


@pytest.mark.parametrize("style", ["causal", "masked"])
@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_all_copies_of_a_document_are_on_one_side(tmp_path, numbers, style, length, kind):
    documents = five_times([document(number, length) for number in range(20)])
    path = write_documents(tmp_path / "a.jsonl", documents)
    if kind == "tokens":
        path = megatron(tmp_path / "a", [id for ids in documents for id in (*ids, END if style == "causal" else 2)])
    made = corpus(path, style, tokenizer=numbers, seq_len=8)
    train = pickle.loads(pickle.dumps(made.dataset("train")))
    trained, held = ({id // 100 for id in predicted(windows)} for windows in (train, made.dataset("eval")))
    assert held and not trained & held and len(trained) >= 18
    assert predicted(train).total() >= 5 * length * len(trained) - 8


@pytest.mark.slow
@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(1, 99), min_size=3, max_size=30),
    draw=st.randoms(use_true_random=False),
    seq_len=st.integers(2, 12),
    stride=st.sampled_from([None, 1]),
)
def test_no_source_predicts_a_token_that_any_holds_out(tmp_path_factory, numbers, lengths, draw, seq_len, stride):
    folder, shared = tmp_path_factory.mktemp("mix"), [document(*each) for each in enumerate(lengths)]
    sources = {}
    for number, name in enumerate("abc"):
        documents = [*draw.choices(shared, k=draw.randint(0, 40)), *[document(35 + number, 99)] * draw.randint(1, 2)]
        sources[name] = {"path": write_documents(folder / f"{name}.jsonl", draw.sample(documents, len(documents)))}
    sources["c"]["eval_path"] = write_documents(folder / "own.jsonl", [document(39, 20)])
    made = text_corpus(Data(mix=sources, tokenizer=numbers, seq_len=seq_len, stride=stride), "causal")
    trained, held = (predicted(made.dataset(split)) for split in ("train", "eval"))
    assert list(made.dataset("eval").sources) == ["a", "b", "c"] and not trained & held


def test_a_long_text_that_is_there_twice_loses_only_the_held_out_part_of_each(tmp_path, numbers):
    for name in "ab":
        saved(tmp_path, f"books/{name}.txt", " ".join(map(str, range(100, 900))))
    made = corpus(tmp_path / "books", tokenizer=numbers, seq_len=8)
    trained, held = predicted(made.dataset("train")), predicted(made.dataset("eval"))
    assert len(made.dataset("eval")) == 5 and not trained & held
    assert len(trained | held) == 800 and trained.total() >= 2 * len(trained) - 8
    seen = np.ones(4100)
    seen[[END, *trained]] += [1, *[2] * len(trained)]
    asked = [id for window in made.dataset("eval") for id in window[1:]]
    assert made.frequency_loss() == pytest.approx(-np.log(seen[asked] / seen.sum()).mean(), rel=1e-2)


def test_a_conversation_that_one_source_holds_out_is_trained_on_by_none(tmp_path):
    write_tokenizer(tmp_path, TEMPLATES["chatml"])
    files = {"a": range(40), "b": range(59, -1, -1), "c": range(80), "own": [99]}
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", chats(numbers)) for name, numbers in files.items()}
    mix = {"a": {"path": paths["a"]}, "b": {"path": paths["b"]}, "c": {"path": paths["c"], "eval_path": paths["own"]}}
    saved(tmp_path, "config.json", "{}")
    made = chat_corpus(Data(mix=mix, seq_len=99), None, Pretrained(str(tmp_path), None))
    train, held = ids_of(made.samples("train")), ids_of(made.samples("eval"))
    assert held.total() == 2 + 3 + 1 and not train & held and len(train | held) == 81


def test_rows_that_are_all_the_same_are_all_trained_on_and_the_plan_says_why(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "the same", "label": number % 2} for number in range(50)])
    for style, samples in ("labelled", 50), ("causal", 28):
        made = corpus(path, style)
        assert len(made.dataset("train")) == samples and made.dataset("eval") is None
        assert "0 held out, since too few of its rows differ" in made.describe()["tokens"]


def test_a_row_that_is_most_of_the_source_is_never_held_out(tmp_path):
    for rare in ["a"], list("abcdefghijklmnopqrstuvwxyz"):
        for place in range(0, len(rare) + 1, len(rare) // 3 or 1):
            texts = [*rare[:place], *["common"] * 30, *rare[place:]]
            path = write_rows(tmp_path / "a.jsonl", [{"text": x, "label": n % 2} for n, x in enumerate(texts)])
            assert len(corpus(path, "labelled").samples("eval")) <= 1


def test_a_source_with_nothing_but_held_out_rows_is_refused(tmp_path, numbers):
    documents = [document(number, 9) for number in range(20)]
    whole = write_documents(tmp_path / "whole.jsonl", documents * 2)
    (held,) = {id // 100 - 1 for id in predicted(corpus(whole, tokenizer=numbers, seq_len=8).dataset("eval"))}
    mix = {"part": {"path": write_documents(tmp_path / "part.jsonl", [documents[held]])}, "whole": {"path": whole}}
    with pytest.raises(InputError, match=r"data.mix.part.path: .*part.jsonl has nothing left to train on"):
        text_corpus(Data(mix=mix, tokenizer=numbers, seq_len=8), "causal").dataset("train")


@pytest.mark.parametrize(
    ("path", "eval_path"), [("web", "web/withheld.jsonl"), ("web/*", "link.jsonl"), ("**/w*.jsonl", "web/with*")]
)
def test_no_source_trains_on_the_eval_path_of_another(tmp_path, monkeypatch, numbers, path, eval_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web").mkdir()
    for number, name in enumerate(["web/words.jsonl", "web/withheld.jsonl", "code.jsonl"]):
        write_documents(tmp_path / name, [document(number, 90)])
    (tmp_path / "link.jsonl").symlink_to("web/withheld.jsonl")
    mix = {"web": {"path": path}, "code": {"path": "code.jsonl", "eval_path": eval_path}}
    made = text_corpus(Data(mix=mix, tokenizer=numbers, seq_len=8), "causal")
    assert {id // 100 - 1 for id in predicted(made.dataset("train"))} == {0, 2}
    assert made.describe()["web left out"] == "withheld.jsonl (in data.mix.code.eval_path)"


def test_a_source_that_is_only_the_eval_path_of_another_may_be_scored_but_not_trained_on(tmp_path, numbers):
    a, b = (write_documents(tmp_path / f"{number}.jsonl", [document(number, 90)]) for number in range(2))

    def training(weight):
        mix = {"a": {"path": a, "eval_path": b}, "b": {"path": b, "weight": weight}}
        return text_corpus(Data(mix=mix, tokenizer=numbers, seq_len=8), "causal").dataset("train")

    assert {id // 100 - 1 for id in predicted(training(0))} == {0}
    with pytest.raises(InputError, match=re.escape(f"data.mix.b.path={b} has only files that data.mix.a.eval_path")):
        training(1)


def test_an_eval_path_that_takes_in_the_whole_training_file_is_refused(tmp_path):
    for name in "ab":
        saved(tmp_path, f"{name}.txt", name * 99)
    with pytest.raises(InputError, match=r"data\.path=.*a\.txt has only files that data\.eval_path=.* evaluates on"):
        corpus(tmp_path / "a.txt", eval_path=str(tmp_path)).dataset("train")


@pytest.mark.slow
def test_a_saved_dataset_in_the_training_folder_is_left_out(tmp_path, numbers):
    datasets = pytest.importorskip("datasets")
    write_documents(tmp_path / "a.jsonl", [document(0, 90)])
    datasets.Dataset.from_dict({"text": [" ".join(map(str, document(1, 90)))]}).save_to_disk(tmp_path / "kept")
    made = corpus(tmp_path, tokenizer=numbers, eval_path=f"hf:{tmp_path}/kept")
    assert [{id // 100 - 1 for id in predicted(made.dataset(split))} for split in ("train", "eval")] == [{0}, {1}]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    package = pytest.importorskip("datasets")
    monkeypatch.setattr(package.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(package.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    return package


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "eval_path", "left_out"),
    [
        ("hf:rows", "rows/kept/b.jsonl", "b.jsonl"),
        ("hf:rows", "hf:rows/kept@train", "b.jsonl"),
        ("rows", "hf:rows/kept@train", "kept/b.jsonl"),
        ("hf:saved", "saved/train/data-00001-of-00002.arrow", "data-00001-of-00002.arrow"),
    ],
)
def test_an_eval_file_is_left_out_of_a_local_dataset(tmp_path, datasets, numbers, path, eval_path, left_out):
    (tmp_path / "rows/kept").mkdir(parents=True)
    for number, name in enumerate(["rows/a[1].jsonl", "rows/kept/b.jsonl"]):
        write_documents(tmp_path / name, [document(number, 90)])
    datasets.load_dataset("rows").save_to_disk("saved", num_shards={"train": 2})
    made = corpus(path, tokenizer=numbers, eval_path=eval_path)
    assert [{id // 100 - 1 for id in predicted(made.dataset(split))} for split in ("train", "eval")] == [{0}, {1}]
    assert made.describe()["left out"] == f"{left_out} (in data.eval_path)"


@pytest.mark.slow
def test_a_saved_dataset_that_another_source_is_scored_on_is_refused(tmp_path, datasets, numbers):
    datasets.Dataset.from_dict({"text": [" ".join(map(str, document(1, 90)))]}).save_to_disk("saved")
    own = write_documents(tmp_path / "a.jsonl", [document(0, 90)])
    mix = {"a": {"path": own, "eval_path": "hf:saved"}, "b": {"path": "hf:saved"}}
    with pytest.raises(InputError, match=r"b\.path=hf:saved has only files that data\.mix\.a\.eval_path"):
        text_corpus(Data(mix=mix, tokenizer=numbers, seq_len=8), "causal").dataset("train")


@pytest.mark.parametrize(("holdout", "held"), [(0, 0), (0.07, 7), (0.101, 11), (60, 60)])
def test_holdout_is_a_share_or_a_count_of_the_rows_or_sequences(tmp_path, numbers, holdout, held):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"text {n}", "label": n % 2} for n in range(100)])
    text = write_documents(tmp_path / "text.jsonl", [range(100, 901)])
    for path, style, keys in (rows, "labelled", {}), (text, "causal", {"tokenizer": numbers, "seq_len": 8}):
        made = corpus(path, style, holdout=holdout, **keys)
        assert (len(made.dataset("train")), len(made.dataset("eval") or ())) == (100 - held, held)
        assert made.fingerprint() != corpus(path, style, **keys).fingerprint()
        with pytest.raises(InputError, match=r"which has 100, and leave none to train on"):
            corpus(path, style, holdout=100, **keys).dataset("train")


def test_holdout_counts_duplicates_and_keeps_them_on_one_side(tmp_path):
    write_tokenizer(tmp_path, TEMPLATES["chatml"])
    path = write_rows(tmp_path / "a.jsonl", five_times(chats(range(20))))
    made = corpus_of(tmp_path, path, eval_path=None, holdout=0.3)
    train, held = ids_of(made.dataset("train")), ids_of(made.dataset("eval"))
    assert (train.total(), held.total()) == (70, 30) and not train & held
    assert corpus_of(tmp_path, path, eval_path=None, holdout=0).dataset("eval") is None
    with pytest.raises(InputError, match="held out with its duplicates"):
        corpus_of(tmp_path, path, eval_path=None, holdout=4).dataset("eval")


def test_holdout_applies_to_each_source_of_a_mix_that_has_none_of_its_own(tmp_path, numbers):
    mix = {
        "a": {"path": str(write_documents(tmp_path / "a.jsonl", [range(100, 901)]))},
        "b": {"path": str(write_documents(tmp_path / "b.jsonl", [range(1000, 1801)])), "holdout": 3},
    }
    made = corpus(None, mix=mix, holdout=0.2, tokenizer=numbers, seq_len=8)
    assert [len(source.samples("eval")) for source in made.corpora.values()] == [20, 3]
