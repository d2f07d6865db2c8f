import math
import pickle
import tracemalloc

import numpy as np
import pytest
import tokenizers

from gacc.launcher.errors import InputError
from gacc.recipes.data.tokenised import tokenising
from tests.recipes.data.corpora import ROWS, TEXT, corpus, jsonl, saved, table


def numbered(folder, ids, **keys):
    """A corpus whose tokens are `ids`."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(max(ids) + 1)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(folder / "numbers.json"))
    return corpus(saved(folder, "a.txt", " ".join(map(str, ids))), tokenizer=str(folder / "numbers.json"), **keys)


def test_the_token_id_70000_reads_back_and_is_refused_by_a_smaller_model(tmp_path):
    made = numbered(tmp_path, [1, 70000, 65536], seq_len=2)
    assert made.dataset("train")[0].tolist() == [1, 70000, 65536]
    made.require_ids_below(70001)
    with pytest.raises(InputError, match=r"id 70000, beyond the model's vocabulary of 70,000"):
        made.require_ids_below(70000)


def test_masked_packing_keeps_the_text_in_order_and_holds_rows_out(tmp_path):
    made = corpus(saved(tmp_path, "a.txt", TEXT), "masked", tokenizer=None)
    tokenizer = made.tokenizer
    ids = tokenizer.encode([TEXT], literal=True)[0].tolist()
    rows = [[tokenizer.cls_id, *ids[i : i + 14], tokenizer.sep_id] for i in range(0, len(ids) - 13, 14)]
    held_out = [row.tolist() for row in made.dataset("eval")]
    assert len(held_out) == len(rows) // 20 > 0
    assert [row.tolist() for row in made.dataset("train")] == [row for row in rows if row not in held_out]
    assert set(ids) <= set(tokenizer.ordinary_ids) == set(range(5, tokenizer.size))


@pytest.mark.parametrize(("stride", "count"), [(None, 95), (1, 5 * 145), (5, 5 * 29)])
def test_no_training_window_predicts_a_held_out_token(tmp_path, stride, count):
    made = numbered(tmp_path, range(801), seq_len=8, stride=stride)
    train, held_out = (np.stack(made.dataset(split)) for split in ("train", "eval"))
    assert train.shape == (count, 9) and held_out.shape == (5, 9)
    assert (np.diff(train) == 1).all()
    assert not set(train[:, 1:].flat) & set(held_out[:, 1:].flat)
    if stride != 5:
        assert {*train[:, 1:].flat, *held_out[:, 1:].flat} == set(range(1, 801))


@pytest.mark.parametrize(("length", "held_out"), [(17, 0), (33, 1)])
def test_the_smallest_texts(tmp_path, length, held_out):
    made = corpus(saved(tmp_path, "a.txt", "a" * (length - 1)))
    assert len(made.dataset("train")) == 1 and len(made.dataset("eval") or ()) == held_out
    assert ("baseline" in made.describe()) == bool(held_out)


@pytest.mark.parametrize(("style", "separator"), [("causal", "<|endoftext|>"), ("masked", "[SEP]")])
def test_a_token_separates_documents(tmp_path, style, separator):
    path = saved(tmp_path, "a.jsonl", jsonl([("a", 0), (" ", 0), ("b", 0), ("c", 0)]))
    made = corpus(path, style, tokenizer=None, seq_len=4 if style == "causal" else 7)
    tokens = [made.tokenizer.backend.id_to_token(id) for id in made.dataset("train")[0]]
    assert (tokens if style == "causal" else tokens[1:-1]) == ["a", separator, "b", separator, "c"]


def test_the_frequency_baseline(tmp_path):
    train, held_out = saved(tmp_path, "a.txt", "aab"), saved(tmp_path, "b.txt", "xabb")
    expected = -(math.log(3 / 260) + 2 * math.log(2 / 260)) / 3
    assert corpus(train, seq_len=3, eval_path=str(held_out)).frequency_loss() == pytest.approx(expected)
    both = saved(tmp_path, "c.txt", "aab\nabbx")
    assert corpus(both, seq_len=3).frequency_loss() == pytest.approx(expected + math.log(262 / 260))


def test_labelled_rows_are_cut_and_a_repeating_order_is_not_held_out(tmp_path):
    path = saved(tmp_path, "a.csv", table([(f"{n} is a long row", (10, 2)[n % 2]) for n in range(400)]))
    made = corpus(path, "labelled", seq_len=5)
    train, held_out = made.dataset("train"), made.dataset("eval")
    assert made.labels == ["2", "10"] and (len(train), len(held_out)) == (380, 20)
    assert {label for _, label in held_out} == {0, 1}
    found = {int(bytes(ids[1:-1].tolist()).split()[0]): label for ids, label in (*train, *held_out)}
    assert found == {n: 1 - n % 2 for n in range(400)}
    assert train[0][0][[0, 4]].tolist() == [made.tokenizer.cls_id, made.tokenizer.sep_id]
    assert "accuracy 0." in made.describe()["baseline"]


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        (ROWS, [("a", "no"), ("b", "new")], "b.jsonl, line 2: the label 'new' is not one"),
        (ROWS[:1], ROWS[:1], "every row has the label 'no'"),
        ([("a", 0.5)], ROWS, "a.jsonl, line 1: the field 'label' holds 0.5"),
        ([*ROWS, ("", "no")], ROWS, "a.jsonl, line 6: the row has a label and no text"),
    ],
)
def test_bad_labels(tmp_path, train, held_out, message):
    other = saved(tmp_path, "b.jsonl", jsonl(held_out))
    with pytest.raises(InputError, match=message):
        corpus(saved(tmp_path, "a.jsonl", jsonl(train)), "labelled", eval_path=str(other)).describe()


@pytest.mark.parametrize(
    ("style", "keys", "message"),
    [
        ("masked", {"seq_len": 2}, "3 or more"),
        ("masked", {"vocab_size": 600}, "data.vocab_size=null"),
        ("causal", {"tokenizer": None, "vocab_size": 100}, "data.vocab_size=257 or more"),
        ("causal", {"label_field": "class"}, "reads no labels"),
        ("causal", {"text_field": "body"}, "has no fields"),
        ("labelled", {"stride": 1}, "data.stride=null"),
        ("labelled", {}, "has no labels"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(tmp_path, style, keys, message):
    with pytest.raises(InputError, match=message):
        corpus(saved(tmp_path, "a.txt", TEXT), style, **keys).describe()


def test_the_plan_points_out_labels_that_look_like_slips(tmp_path):
    sound = ROWS[:4]
    assert "check" not in corpus(saved(tmp_path, "a.jsonl", jsonl(sound)), "labelled").describe()
    path = saved(tmp_path, "a.jsonl", jsonl([*sound, ("a", "Yes."), ("Total", 5)]))
    assert corpus(path, "labelled").describe()["check"] == (
        f"{path}, line 5: the label 'Yes.' is another class than 'yes'; {path}, line 6: no other row has the label '5'"
    )


def test_the_fingerprint_follows_the_tokens(tmp_path):
    clean = corpus(saved(tmp_path, "a.txt", TEXT)).fingerprint()
    assert corpus(saved(tmp_path, "b.txt", TEXT.replace("\n", "\r\n").encode("utf-16"))).fingerprint() == clean
    assert corpus(saved(tmp_path, "a.txt", TEXT.replace("Line 7", "Lime 7"))).fingerprint() != clean


def test_a_run_keeps_its_tokenizer_and_labels_when_the_text_is_gone(tmp_path):
    path, run = saved(tmp_path, "a.csv", table()), tmp_path / "run"
    first = corpus(path, "labelled", run, tokenizer=None)
    assert first.vocab_size_hint() == 30522 and first.tokenizer.size < 512 and not run.exists()
    first.dataset("train")
    path.unlink()
    later = corpus(path, "labelled", run, tokenizer=None)
    assert later.vocab_size_hint() == first.tokenizer.size and later.tokenizer.digest == first.tokenizer.digest
    assert later.labels == ["maybe", "no", "yes"]


def test_the_saved_tokenizer_binds_only_once_there_are_weights(tmp_path):
    one, two, run = saved(tmp_path, "a.txt", TEXT), saved(tmp_path, "b.txt", TEXT.upper()), tmp_path / "run"
    digests = []
    for path in one, two:
        (made := corpus(path, run_dir=run, tokenizer=None)).dataset("train")
        digests.append(made.tokenizer.digest)
    (run / "checkpoints/step-1").mkdir(parents=True)
    assert corpus(one, run_dir=run, tokenizer=None).tokenizer.digest == digests[1] != digests[0]
    for keys in {"tokenizer": "bytes"}, {"tokenizer": None, "vocab_size": 300}:
        with pytest.raises(InputError, match="belong to the tokenizer kept there"):
            corpus(two, run_dir=run, **keys).dataset("train")


def test_samples_reach_a_loader_worker_without_a_copy_of_the_tokens(tmp_path):
    made = corpus(saved(tmp_path, "a.txt", TEXT * 300), seq_len=512)
    packed = pickle.dumps((made, made.dataset("train")))
    assert len(packed) < 100_000
    np.testing.assert_array_equal(pickle.loads(packed)[1][-1], made.dataset("train")[-1])


@pytest.mark.parametrize("name", ["one line.txt", "rows.jsonl", "array.json"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    block = "word " * 2000 if name.endswith(".txt") else jsonl([("word " * 2000, 0)])
    peaks = []
    for copies in 400, 2000:
        content = f"[{','.join([block] * copies)}]" if name == "array.json" else block * copies
        made = corpus(saved(tmp_path, name, content), seq_len=4096)
        tracemalloc.start()
        made.describe()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2_000_000


def test_threads_keep_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "usable_cores", lambda: 4)
    monkeypatch.setattr(tokenising, "BATCH_CHARACTERS", 1)
    ids = list(range(20_000))
    assert numbered(tmp_path, ids, seq_len=19_999).dataset("train")[0].tolist() == ids
