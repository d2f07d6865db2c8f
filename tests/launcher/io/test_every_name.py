"""Users' files under every name that real runs and exports write survive train, branch and export."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gacc.launcher.checkpoint import directory
from gacc.launcher.io import export_files, run_files, staging
from tests.cli import gacc_forked, gacc_here
from tests.launcher.io.own_files import CLASSIFY, GPT, PROMPTS, TINY, held, put, succeed, write_data
from tests.recipes.sft import jobs

pytest.importorskip("transformers")
pytest.importorskip("tensorboard")
pytestmark = pytest.mark.slow

ALL = [*PROMPTS, "checkpoint.every=1", "checkpoint.keep=1", "profile.steps=1", "log.tensorboard=true"]
LORA = [*GPT, *ALL, "lora.rank=2", "checkpoint.init_from=first"]
CHAT = ["train", "+recipe=sft", *TINY, "model.pretrained=chat", "data.path=chat/train.jsonl", "data.seq_len=200"]
TRAIN = {
    "classify": CLASSIFY,
    "lora": LORA,
    "chat": CHAT,
    "branch": ["train", "checkpoint.branch_from=lora", "train.steps=3"],
    "chat-branch": ["train", "checkpoint.branch_from=chat-run", "train.steps=3"],
}
EXPORT = [["lora"], ["lora", "--adapter"], ["lora", "--plain"], ["lora", "--shard-size=16KB"], ["chat-run"]]
CONTENTS = [
    b"Mine.\n",
    b"train:\n  steps: 5\n",
    json.dumps(["liked", "disliked"]).encode(),
    json.dumps({"step": 1, "loss": 2.5, "text": "mine"}).encode() + b"\n",
    bytes(range(256)),
]


def folder_of(kind):
    return "chat-run" if kind == "chat" else kind


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Runs and exports of every kind, and the names that they had at the end or in the middle of a save."""
    names, strangers, publish = set(), set(), directory.publish

    def look(run):
        files = staging.files_in(run)
        names.update(path.relative_to(run).as_posix() for path in files)
        strangers.update(path for path in files if not run_files.is_ours(run, path))

    def looking(folder, step):
        look(folder.parents[1])
        publish(folder, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("made"))
        patch.setattr(directory, "publish", looking)
        write_data()
        jobs.write(Path("chat"))
        succeed(*GPT, "run.dir=first", "checkpoint.every=1")
        Path("first/checkpoints/step-2/manifest.json").unlink()  # The resume sets it aside, and drops rows.
        succeed("train", "run.dir=first")
        for kind, line in TRAIN.items():
            succeed(*line, f"run.dir={folder_of(kind)}")
        assert gacc_forked(*GPT, "-m", "seed=1", "run.dir=sweep", cwd=".").status == 0
        shutil.rmtree("sweep/0")
        for run in "first", "sweep", *map(folder_of, TRAIN):
            look(Path(run))

        exported = set()
        for number, (run, *flags) in enumerate(EXPORT):
            succeed("export", run, out := Path(f"out-{number}"), *flags)
            exported |= {path.relative_to(out).as_posix() for path in staging.files_in(out)}
            strangers |= {*staging.files_in(out)} - export_files.earlier(out) - {out / export_files.RECORD}
        names = {name for name in names if not name.startswith((run_files.RECEIPTS, "tensorboard/"))}
        names = {name for name in names if "damaged" not in name}  # Those have a time or a digest in them.
        yield SimpleNamespace(run=sorted(names), export=sorted(exported), strangers=strangers)


def test_every_file_that_gacc_writes_is_known_to_be_gaccs(made):
    assert made.strangers == set()
    assert {".lock-owner", "checkpoints/partial-1/manifest.json", "base/model.safetensors", "labels.json"} < {*made.run}


def plant(folder, name, content, way):
    """Puts a user's file at `name`, or at its first folder. Returns the paths that must keep `content`."""
    path = folder / (Path(name).parts[0] if way == "in place of its folder" else name)
    if any(above.is_file() for above in path.parents):
        return []
    if path.is_dir():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if "link" not in way:
        return [put(path, content)]
    original = put(folder.with_name("originals") / name.replace("/", "-"), content)
    (os.symlink if way == "symbolic link" else os.link)(original, path)
    return [path, original]


def check(words, source, files):
    """Runs a command on a copy of `source`, or a new folder, after putting users' `files` there."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "folder")
        shutil.copytree(source, folder) if source else folder.mkdir()
        planted = {path: content for name, content, way in files for path in plant(folder, name, content, way)}
        planted = {path: content for path, content in planted.items() if path.is_file()}
        before = held(scratch)
        done = gacc_here(*(word.replace("FOLDER", str(folder)) for word in words))
        assert done.status in (0, 2), done.err
        assert {path: path.read_bytes() for path in planted} == planted
        if done.status:
            assert str(folder) in done.err and held(scratch) == before


def users_files(names):
    ways = st.sampled_from(["file", "symbolic link", "hard link", "in place of its folder"])
    file = st.tuples(st.sampled_from(names), st.sampled_from(CONTENTS), ways)
    return st.lists(file, min_size=1, max_size=3, unique_by=lambda each: each[0].partition("/")[0])


@settings(max_examples=60)
@given(st.data())
def test_users_files_survive_train_and_branch(made, data):
    kind = data.draw(st.sampled_from(list(TRAIN)))
    source = data.draw(st.sampled_from([None, folder_of(kind)]))
    names = made.run
    if source:  # A run whose own tokenizer, weights or checkpoint has been replaced is damaged, and says so later.
        names = [name for name in names if "/" not in name or not Path(source, name.partition("/")[0]).exists()]
        names = [*(name for name in names if name != "labels.json"), "logs/rank-0.log", "logs/dropped.jsonl"]
        names.append("logs/gacc.log")
    check([*TRAIN[kind], "train.steps=4", "run.dir=FOLDER"], source, data.draw(users_files(names)))


def test_a_users_config_with_no_task_is_named(made):
    check([*TRAIN["branch"], "run.dir=FOLDER"], None, [("config.yaml", b"train:\n  steps: 5\n", "file")])


@settings(max_examples=40)
@given(st.data())
def test_users_files_survive_an_export(made, data):
    run, *flags = data.draw(st.sampled_from(EXPORT))
    source = data.draw(st.sampled_from([None, *(f"out-{number}" for number in range(len(EXPORT)))]))
    check(["export", run, "FOLDER", *flags], source, data.draw(users_files(made.export + made.run)))


def test_each_name_survives_alone(made):
    for name in made.run:
        for kind in "lora", "branch":
            check([*TRAIN[kind], "run.dir=FOLDER"], None, [(name, CONTENTS[0], "file")])
    for name in made.export:
        for run, *flags in EXPORT:
            check(["export", run, "FOLDER", *flags], None, [(name, CONTENTS[0], "file")])
