"""Numbers and lists of labels, as people save them."""

import math
import pickle
from decimal import Decimal

import pytest

from gacc.launcher.errors import InputError
from tests.recipes.data.corpora import corpus, jsonl, saved, table

LISTS = [["a", "b c"], [], ["b c"]]
NUMBERED = [["1", "2"], [], ["2"]]
PLACES = [["0", "2"], [], ["1"]]


def written(folder, name, labels):
    rows = [(f"row {number}", label) for number, label in enumerate(labels)]
    if name.endswith(".parquet"):
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(pa.table({"text": [text for text, _ in rows], "label": labels}), folder / name)
        return folder / name
    return saved(folder, name, jsonl(rows) if name.endswith(".jsonl") else table(rows, "\t" if "tsv" in name else ","))


def opened(path, objective, eval_path=None):
    return corpus(path, "labelled", objective=objective, eval_path=str(eval_path or path))


def read(path, objective, eval_path=None):
    made = opened(path, objective, eval_path)
    targets = [target for _, target in made.dataset("eval")]
    return targets if objective == "regression" else [sorted(made.labels[i] for i in each) for each in targets]


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("a.jsonl", [3.8, -2, "0.5", " 1e-3 "], [3.8, -2, 0.5, 0.001]),
        ("a.csv", ["3,8", "\u22122", ",5", "+1,0E2"], [3.8, -2, 0.5, 100]),
        ("a.csv", ["3,125", "2,5"], [3.125, 2.5]),
        ("a.csv", ["3.125", "2"], [3.125, 2]),
        ("a.tsv", ["1,234.5", "1,234,567", "1 234", "1'234.5"], [1234.5, 1234567, 1234, 1234.5]),
        ("a.tsv", ["1.234,5", "0,125", "1\u202f234,5"], [1234.5, 0.125, 1234.5]),
        ("a.parquet", [Decimal("3.80"), Decimal("1")], [3.8, 1]),
    ],
)
def test_numbers(tmp_path, name, labels, expected):
    assert read(written(tmp_path, name, labels), "regression") == expected


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("a.jsonl", [["b c", "a", "a"], [], "b c"], LISTS),
        ("a.parquet", LISTS, LISTS),
        ("a.csv", ['["a","b c"]', "[]", '["b\\u0020c"]'], LISTS),
        ("a.tsv", ["['a', 'b c']", "[ ]", "['b c']"], LISTS),
        ("a.csv", ["['a'\n 'b c']", "[]", "[np.str_('b c')]"], LISTS),
        ("a.csv", ["{'a', 'b c'}", "set()", "('b c',)"], LISTS),
        ("a.csv", ['{a,"b c"}', "{}", "[b c]"], LISTS),
        ("a.csv", ["a, b c", "", "b c"], LISTS),
        ("a.jsonl", ["a|b c", "", "b c|"], LISTS),
        ("a.csv", ["""["it's", 'a, b']""", "[other]"], [["a, b", "it's"], ["other"]]),
        ("a.csv", ["[1 2]", "[]", "[2.]"], NUMBERED),
        ("a.csv", ["1,2", "", "2.0"], NUMBERED),
        ("a.jsonl", [[1, "2"], [], 2], NUMBERED),
        ("a.jsonl", [[0, 1], [1], [0]], [["0", "1"], ["1"], ["0"]]),
        ("a.jsonl", [[1, 0, 1], [0, 0, 0], [0.0, 1.0, 0.0]], PLACES),
        ("a.csv", ["[1. 0. 1.]", "0,0,0", "[False  True False]"], PLACES),
        ("a.jsonl", [[0, 1], [1, 0]], [["1"], ["0"]]),
    ],
)
def test_lists(tmp_path, name, labels, expected):
    assert read(written(tmp_path, name, labels), "multi_label") == expected


@pytest.mark.parametrize(
    ("objective", "name", "labels", "message"),
    [
        ("single_label", "a.csv", ["1", "3.8"], "line 3: .*holds 3.8.*task.objective=regression"),
        ("single_label", "a.jsonl", [["a"]], "line 1: .*holds a list.*task.objective=multi_label"),
        ("regression", "a.jsonl", [1, math.nan], "line 2: the field 'label' holds nan"),
        ("regression", "a.jsonl", [1, None], "line 2: the field 'label' holds null"),
        ("regression", "a.jsonl", [True], "holds true or false"),
        ("regression", "a.jsonl", [[1.5]], "holds a list"),
        ("regression", "a.jsonl", [10**400], "at most 1e.15"),
        ("regression", "a.csv", ["1", ""], "line 3: the field 'label' holds ''"),
        ("regression", "a.csv", ["inf"], "holds 'inf', .* a finite number"),
        ("regression", "a.csv", ["45%"], "holds '45%'"),
        ("regression", "a.csv", ["12", "1,234"], "line 3: .*may be 1.234 or 1234"),
        ("regression", "a.csv", ["1.234", "2,5"], "line 2: .*may be 1.234 or 1234"),
        ("regression", "a.csv", ["1.234", "1.234.567"], "line 2: .*may be 1.234 or 1234"),
        ("multi_label", "a.jsonl", [["a"], None], "line 2: the field 'label' holds null"),
        ("multi_label", "a.jsonl", [["a", None]], "line 1: the field 'label' holds null"),
        ("multi_label", "a.jsonl", [[0.3, 0.7]], "line 1: the field 'label' holds 0.3"),
        ("multi_label", "a.jsonl", [{"a": 1}], "holds an object"),
        ("multi_label", "a.jsonl", [[], []], "no row has a label"),
        ("multi_label", "a.jsonl", [[0, 1, 0], [1, 0]], "line 2 differ in length"),
        ("multi_label", "a.csv", ["a|b", "nan"], "line 3: the field 'label' holds nan"),
        ("multi_label", "a.csv", ["['a']", ""], r"line 3: .* is empty.*Write \[\]"),
        ("multi_label", "a.csv", ["['a', 'b"], "line 2: .* a label is a list"),
        ("multi_label", "a.csv", ["{'a': 1}"], "line 2: .* a label is a list"),
        ("multi_label", "a.csv", ["[0 1 ... 0 0]"], "line 2: .* a label is a list"),
        ("multi_label", "a.csv", ["food, drink|sport"], "unclear which separates"),
    ],
)
def test_bad_labels(tmp_path, objective, name, labels, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, name, labels), objective)


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        (LISTS, [["a"], ["z"]], "b.jsonl, line 2: the label 'z' is not one"),
        ([[0, 1, 0], [1, 0, 1]], [[1]], "b.jsonl, line 1: .* each of 3 labels"),
        ([[0], [1, 2]], [[0, 1, 0]], "b.jsonl, line 1 has a 0 or a 1 for every label"),
    ],
)
def test_evaluation_rows_must_fit_the_training_rows(tmp_path, train, held_out, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, "a.jsonl", train), "multi_label", written(tmp_path, "b.jsonl", held_out))


def test_the_training_rows_decide_what_a_list_of_0_and_1_means(tmp_path):
    held_out = written(tmp_path, "b.jsonl", [[0, 1]])
    assert read(written(tmp_path, "a.jsonl", [[0], [1, 2]]), "multi_label", held_out) == [["0", "1"]]
    assert read(written(tmp_path, "a.jsonl", [[0, 0], [1, 0]]), "multi_label", held_out) == [["1"]]


def test_the_fingerprint_follows_the_labels_and_not_their_spelling(tmp_path):
    def fingerprint(objective, name, labels):
        return opened(written(tmp_path, name, labels), objective).fingerprint()

    lists = fingerprint("multi_label", "a.jsonl", [["a", "b"], ["b"]])
    assert (
        lists == fingerprint("multi_label", "a.csv", ["b|a", "b"]) != fingerprint("multi_label", "a.csv", ["a|b", "a"])
    )
    numbers = fingerprint("regression", "a.jsonl", [0.5, 2])
    assert numbers == fingerprint("regression", "a.csv", ["0,5", "2,0"]) != fingerprint("regression", "a.csv", [0.5, 3])


def test_the_plan_has_the_score_of_guessing(tmp_path):
    train, held_out = written(tmp_path, "a.jsonl", [1, 2, 6]), written(tmp_path, "b.jsonl", [2, 5])
    assert opened(train, "regression", held_out).describe()["baseline"].endswith("eval_loss 2.5 and eval_mae 1.5")
    train, held_out = written(tmp_path, "a.jsonl", [["a", "b"], ["a"], []]), written(tmp_path, "b.jsonl", [["b"]])
    loss = -(math.log(1 - 3 / 5) + math.log(2 / 5)) / 2
    assert opened(train, "multi_label", held_out).describe()["baseline"].endswith(f"eval_loss {loss:.4f}")


@pytest.mark.parametrize(
    ("objective", "labels", "message"),
    [
        ("multi_label", ["a b", "a b"], "no row has more than one label"),
        ("multi_label", ["a|b", "a|b", "A"], "line 4: the label 'A' is another class than 'a'"),
        ("regression", [1.5, 2, 3.5], "a row of totals"),
        ("regression", [2, 2], "every row has the label 2"),
    ],
)
def test_the_plan_points_out_what_looks_like_a_slip(tmp_path, objective, labels, message):
    assert message in opened(written(tmp_path, "a.csv", labels), objective).describe()["check"]


def test_lists_reach_a_loader_worker(tmp_path):
    rows = opened(written(tmp_path, "a.jsonl", LISTS), "multi_label").dataset("train")
    assert [target.tolist() for _, target in pickle.loads(pickle.dumps(rows))] == [[0, 1], [], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_lists_of_class_labels_keep_their_names_and_order(tmp_path, prefix):
    datasets = pytest.importorskip("datasets")
    names = ["sadness", "joy", "anger"]
    kinds = {"text": datasets.Value("string"), "label": datasets.Sequence(datasets.ClassLabel(names=names))}
    for folder, labels in {"a": [[0, 1], [1, 0]], "b": [[0, 1, 0], [1, 0, 0]]}.items():
        rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": labels}, datasets.Features(kinds))
        rows.save_to_disk(tmp_path / folder)
    assert read(f"{prefix}{tmp_path}/a", "multi_label") == [["joy", "sadness"]] * 2
    assert opened(f"{prefix}{tmp_path}/a", "multi_label").labels == names
    with pytest.raises(InputError, match="Cast the column"):
        read(f"{prefix}{tmp_path}/b", "multi_label")
    with pytest.raises(InputError, match=r"task\.objective=multi_label"):
        read(f"{prefix}{tmp_path}/a", "single_label")
