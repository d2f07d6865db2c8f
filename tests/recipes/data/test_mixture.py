"""`data.mix` in the shipped tasks, and on the command line."""

import json

import numpy as np
import pytest
import yaml

from gacc.launcher.errors import InputError
from gacc.recipes.data.corpora import text_corpus
from gacc.recipes.settings import Data
from tests import ranks
from tests.cli import gacc_forked, gacc_here, metrics
from tests.recipes.data.chat.styles import conversations
from tests.recipes.data.corpora import TEXT, corpus
from tests.recipes.data.token_writers import nanogpt
from tests.recipes.samples import reviews, write_rows
from tests.recipes.sft import jobs

MIX = "data.mix={web:{path:web.txt,weight:4},code:{path:code.jsonl,weight:1,text_field:content}}"
TINY = ["+recipe=llama", "model.layers=1", "model.hidden=16", "model.ffn=16", "data.seq_len=8", "batch.size=5"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web.txt").write_text(TEXT)
    write_rows(tmp_path / "code.jsonl", [{"content": row["text"]} for row in reviews(40, 0)])
    return tmp_path


def mixed(sources, style="causal", **keys):
    return text_corpus(Data(**{"mix": sources, "tokenizer": "bytes", "seq_len": 16} | keys), style)


@pytest.mark.parametrize("style", ["causal", "masked"])
def test_each_source_is_read_as_it_would_be_alone_under_its_own_keys(folder, style):
    (folder / "old.dat").write_bytes('{"text": "café au lait, twice a day, and never in the evening"}'.encode("cp1252"))
    sources = {
        "code": {"path": "code.jsonl", "text_field": "content"},
        "ids": {"path": str(nanogpt(folder / "a", range(99), "int32")), "token_dtype": "int32"},
        "old": {"path": "old.dat", "format": "jsonl", "encoding": "cp1252"},
        "web": {"path": "web.txt", "eval_path": "web.txt"},
    }
    made = mixed(sources | {"idle": {"path": "code.jsonl", "text_field": "content", "weight": 0}}, style)
    made.require_ids_below(made.tokenizer.size)
    for split in ("train", "eval"):
        found = made.dataset(split).sources
        assert list(found) == sorted([*sources, *["idle"] * (split == "eval")])
        for name, keys in sources.items():
            np.testing.assert_array_equal(found[name].samples, corpus(style=style, **keys).dataset(split))


def test_sources_that_are_weighed_by_size_give_each_sample_once_in_an_epoch(folder):
    sources = {"code": {"path": "code.jsonl", "text_field": "content"}, "web": {"path": "web.txt"}}
    mix = mixed({name: keys | {"weight": "size"} for name, keys in sources.items()}).dataset("train")
    indices, _ = mix.draw(seed=0, shuffle=True, start=0, count=len(mix))
    assert mix.shares["code"] != mix.shares["web"] and sorted(indices) == list(range(len(mix)))


def test_an_eval_path_gives_the_overall_loss_and_is_not_trained_on(folder):
    (folder / "both").mkdir()
    for name in ("a.txt", "b.txt"):
        (folder / "both" / name).write_text(TEXT + name)
    data = {"tokenizer": "bytes", "seq_len": 16, "eval_path": "both/b.txt", "mix": {"web": {"path": "both"}}}
    keys = {"task._target_": "gacc.recipes.gpt.GptTask", "task.model": {"hidden": 16}, "optimizer.lr": 0}
    ours, plain = ranks.train_each(
        1,
        [
            keys
            | {
                "task.data": data
                | {"mix": {"web": {"path": str(folder / "both")}}, "eval_path": str(folder / "both/b.txt")}
            },
            keys | {"task.data": data | {"mix": None, "eval_path": str(folder / "both/b.txt")}},
        ],
    )
    assert ours.column("eval_loss", "eval") == pytest.approx(plain.column("eval_loss", "eval"))
    assert ours.column("eval_loss/web", "eval") != pytest.approx(ours.column("eval_loss", "eval"))
    assert ours.summary["web left out"] == "b.txt (in data.eval_path)"


def test_conversations_mix_too(tmp_path):
    keys = jobs.keys_of(jobs.write(tmp_path), path=None, eval_path=None) | {"eval.prompts": []}
    files = {name: write_rows(tmp_path / f"{name}.jsonl", conversations(9, seed)) for seed, name in enumerate("ab")}
    both = keys["task.data"] | {"mix": {name: {"path": path} for name, path in files.items()}}
    one, plain = (keys["task.data"] | data for data in ({"mix": {"a": {"path": files["a"]}}}, {"path": files["a"]}))
    both, one, plain = ranks.train_each(2, [keys | {"task.data": data} for data in (both, one, plain)])
    assert one.column("loss") == plain.column("loss") != both.column("loss")
    assert len(both.column("eval_loss/b", "eval")) == 1
    assert both.summary["source a"].startswith("50% of the samples, 1 epochs of 8 conversations, and 1 held out")


@pytest.mark.slow
def test_a_branch_takes_a_new_mix_with_the_trunks_tokenizer_where_a_resume_refuses_it(folder):
    first = [*TINY, "data.tokenizer=null", "train.steps=4", "run.dir=trunk"]
    assert gacc_forked("train", *first, MIX, cwd=folder).status == 0
    assert {"eval_loss/web", "eval_loss/code"} < metrics(folder / "trunk")[-1].keys()
    refused = gacc_forked("train", "run.dir=trunk", "train.steps=6", "data.mix.code.weight=2", cwd=folder)
    assert refused.status == 2 and "checkpoint.branch_from" in refused.err
    (folder / "code.jsonl").rename(folder / "moved [1].jsonl")
    assert gacc_forked("train", "run.dir=trunk", "data.mix.code.path=moved [1].jsonl", cwd=folder).status == 0

    new = ["checkpoint.branch_from=trunk", "run.dir=branch", "train.steps=6", "data.mix={prose:{path:web.txt}}"]
    planned = json.loads(gacc_here("plan", "--json", *new).out)["lines"]
    assert (branched := gacc_forked("train", *new, cwd=folder)).status == 0
    assert [name for name in metrics(folder / "branch")[-1] if "/" in name] == ["eval_loss/prose"]
    manifest = json.loads((folder / "branch/checkpoints/step-6/manifest.json").read_text())["checkpoint"]
    places = {source["name"]: (source["weight"], source["before"]) for source in manifest["states"]["mix"]["sources"]}
    assert places == {"prose": (1, 16), "code": (0, 4)}
    assert planned["source prose"] in branched.out
    kept = [(folder / run / "tokenizer/tokenizer.json").read_bytes() for run in ("trunk", "branch")]
    assert kept[0] == kept[1]
    assert gacc_forked("export", "branch", "out", cwd=folder).status == 0


def test_the_plan_shows_each_sources_tokens_and_epochs(folder):
    lines = json.loads(gacc_here("plan", "--json", *TINY, MIX, "train.steps=100").out)["lines"]
    windows = (len(TEXT.encode()) - 1) // 8
    train = windows - windows // 20
    assert lines["source web"].startswith(
        f"80% of the samples, {400 / train:.3g} epochs of {len(TEXT.encode()):,} tokens"
    )


def test_a_later_layer_chooses_between_the_path_and_the_mix(folder):
    assert gacc_here("train", *TINY, "data.path=web.txt", "--cfg", "job", "--resolve").status == 0
    saved = folder / "saved.yaml"
    for before, after, cleared in (("data.path=web.txt", MIX, "path"), (MIX, "data.path=web.txt", "mix")):
        saved.write_text(gacc_here("train", *TINY, before, "--cfg", "job", "--resolve").out)
        assert yaml.safe_load(gacc_here("train", "--from", saved, after, "--cfg", "job").out)["data"][cleared] is None
    left = gacc_here("train", "--from", saved, "data.mix.code=null", "--cfg", "job", "-p", "data.mix").out
    assert list(yaml.safe_load(left)) == ["web"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        *(([MIX, f"data.mix.code.weight={bad}"], "data.mix.code.weight cannot be") for bad in (-1, "a", "nan", "true")),
        ([MIX, "data.mix.code.wieght=1"], "Unknown key data.mix.code.wieght. Did you mean data.mix.code.weight?"),
        ([MIX, "data.mix.code.weight=size"], "both numbers and `size`"),
        ([MIX, "data.path=web.txt"], "data.path and data.mix are both set"),
        (["data.mix={web:web.txt}"], "data.mix.web is a section"),
        (["data.mix={web:{weight:1}}"], "data.mix.web.path is not set"),
        (["data.mix={a/b:{path:web.txt}}"], "cannot have the name 'a/b'"),
        (["data.mix={web:{path:web.txt,weight:0}}"], "data.mix has no source with a weight above 0"),
        (["data.mix={}"], "data.mix has no source"),
        (["data.mix=[web.txt]"], "data.mix cannot be ['web.txt']"),
        ([MIX, "data.mix.web.path=empty.txt"], "data.mix.web.path: empty.txt is empty"),
        ([MIX, "data.mix.web.path=lost.txt"], "data.mix.web.path: no such file"),
        ([MIX, "data.mix.web.encoding=runes"], "data.mix.web.encoding cannot be 'runes'"),
        ([MIX, "data.mix.web.token_dtype=uint16"], "data.mix.web.token_dtype is for files of tokens"),
        ([MIX, "data.mix.web.text_field=body"], "is read as plain text, which has no fields"),
        (["schedule=wsd", "schedule.decay_steps=201"], "schedule.decay_steps=201 does not fit in the run's 200"),
    ],
)
def test_bad_input_is_named(folder, overrides, words):
    (folder / "empty.txt").touch()
    result = gacc_here("prepare", *TINY, *overrides)
    assert result.status == 2 and words in result.err


def test_a_classifier_refuses_a_mix():
    with pytest.raises(InputError, match="mix is for language models"):
        corpus(None, "labelled", mix={"a": {"path": "a"}})
