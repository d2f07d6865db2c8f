"""An export replaces only an earlier export, and never an input of its run."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gacc.launcher.io import export_files, staging
from tests.launcher.checkpoint.runs import go
from tests.launcher.io.own_files import GPT, TINY, put, refused, succeed, write_data
from tests.recipes.samples import write_model
from tests.toys import Awkward

slow = pytest.mark.slow
RELEASED = Path(__file__).parents[2] / "released/exports"
LORA = ["train", "+recipe=gpt", *TINY, "data.path=rows.jsonl", "model.pretrained=base", "lora.rank=2"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run `first`, its export `base`, and a LoRA run on that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("made"))
        write_data()
        succeed(*GPT, "run.dir=first")
        succeed("export", "first", "base")
        succeed(*LORA, "run.dir=run")
    return folder


@pytest.fixture(autouse=True)
def own_copy(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def names(folder):
    return {path.relative_to(folder).as_posix() for path in staging.files_in(Path(folder))}


def test_the_runs_base_is_refused_though_gacc_exported_it(made, tmp_path):
    Path("link").symlink_to("base")
    for out in "base", "link", "run/../base/", tmp_path / "base", made / "base":  # The run began in `made`.
        for flags in [], ["--adapter"], ["--plain"]:
            refused("export", "run", out, *flags, naming="is this run's model.pretrained=base")


def test_a_new_folder_with_the_name_of_an_adapters_base_is_refused():
    shutil.rmtree("base")  # As when the name is a hub's.
    refused("export", "run", "base", naming="is this run's model.pretrained=base")


def test_an_unrelated_config_is_refused_and_an_earlier_export_is_replaced():
    put("mine/config.json", b'{"mine": true}')
    refused("export", "run", "mine", naming="mine/config.json")
    notes = put("out/README.md")
    succeed("export", "first", "out", "--shard-size=4KB")
    succeed("export", "run", "out")
    succeed("export", "run", "fresh")
    assert notes.read_bytes() == b"The user's own.\n"
    notes.unlink()
    succeed("export", "run", "out")
    assert [*map(Path.read_bytes, staging.files_in(Path("out")))] == [
        *map(Path.read_bytes, staging.files_in(Path("fresh")))
    ]
    succeed("export", "run", "out", "--plain")
    assert names("out") == {export_files.RECORD, "model.safetensors"}


def test_an_export_of_an_exports_run_keeps_every_earlier_card():
    put("run/pretrained/original/files/BASE_MODEL_CARD.md", b"The first authors.")
    succeed("export", "run", "out")
    cards = Path("out/BASE_MODEL_CARD.md").read_text()
    assert cards.startswith(Path("base/README.md").read_text()) and cards.endswith("The first authors.")


def test_an_adapter_and_a_whole_model_never_share_a_folder():
    succeed("export", "run", "adapter", "--adapter")
    succeed("export", "run", "adapter", "--adapter")
    succeed("export", "run", "plain", "--plain")
    for words in ["run"], ["first"], ["run", "--plain"]:
        refused("export", *words, "adapter", naming="holds an adapter")
    refused("export", "run", "plain", "--adapter", naming="holds a whole model")


def test_a_file_that_the_user_changed_or_that_would_be_loaded_too_is_refused():
    for name in "generation_config.json", "chat_template.jinja", "model.safetensors.index.json", export_files.RECORD:
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("base", "out")
        refused("export", "first", "out", naming=put(f"out/{name}"))


def test_parts_of_runs_and_files_that_an_input_links_to_are_refused():
    for out in "run/tokenizer", "run/pretrained", "first/checkpoints/step-2":
        refused("export", "run", out, "--plain", naming="holds files that a run needs")
    Path("base").rename("store")
    Path("base").mkdir()
    for path in Path("store").glob("[!.]*"):
        Path("base", path.name).symlink_to(path.absolute())
    refused("export", "run", "store", naming="by model.pretrained=base")


@pytest.mark.parametrize("release", ["ed3ea64", "92f0438", "92f0438-adapter"])
def test_an_export_of_a_release_is_replaced_and_a_file_added_later_is_not(release):
    out = Path(shutil.copytree(RELEASED / release, "out", copy_function=shutil.copy))
    for path in out.iterdir():
        os.utime(path, (1e9, 1e9))
    assert export_files.earlier(out) == set(out.iterdir())
    flags = ["--adapter"] if "adapter" in release else []
    template = put("out/chat_template.jinja")
    refused("export", "run", "out", *flags, naming=template)
    template.unlink()
    succeed("export", "run", "out", *flags)
    succeed("export", "run", "fresh", *flags)
    assert Path("out", export_files.RECORD).read_text() == Path("fresh", export_files.RECORD).read_text()
    assert names("out") == names("fresh")


def test_a_plain_export_of_the_first_release_is_known_by_its_weights():
    succeed("export", "first", "fresh", "--plain")
    state = load_file("fresh/model.safetensors")
    Path("out").mkdir()
    save_file({name: tensor + 1 for name, tensor in state.items()}, "out/model.safetensors", {"format": "pt"})
    refused("export", "first", "out", "--plain", naming="out/model.safetensors")
    save_file(state, "out/model.safetensors", {"format": "pt"})
    succeed("export", "first", "out", "--plain", "--dtype=bf16")


@slow
def test_a_folder_from_save_pretrained_is_a_strangers_even_over_an_old_export():
    pytest.importorskip("transformers")
    write_model(Path("theirs"), "gpt2")
    assert export_files.earlier(Path("theirs")) == set()
    shutil.copytree(RELEASED / "92f0438", "tuned", copy_function=shutil.copy)
    for name in "model.safetensors", "config.json":
        shutil.copy(Path("theirs", name), "tuned")
    for out in "theirs", "tuned":
        refused("export", "first", out, naming=f"{out}/config.json")


class OwnExport(Awkward):
    def __init__(self, teacher=None):
        super().__init__()

    def export(self, state, folder):
        for name in json.loads(Path("names.json").read_text()):
            (folder / name).parent.mkdir(exist_ok=True)
            torch.save(state, folder / name)


@slow
def test_a_tasks_own_export_replaces_only_its_own_files():
    go(1, Path("own").absolute(), {"task._target_": f"{__name__}.OwnExport", "task.teacher": "teacher"})
    put("names.json", b'["a.pt", "old/b.pt"]')
    mine = put("out/c.pt")
    for out in "out", "teacher":
        succeed("export", "own", out)
    refused("export", "own", "teacher", naming="by task.teacher=teacher")

    put("names.json", b'["teacher/a.pt"]')
    refused("export", "own", ".", naming="by task.teacher=teacher")
    put("names.json", b'["a.pt", "c.pt"]')
    refused("export", "own", "out", naming=mine)
    put("names.json", b'["a.pt", "adapter_config.json"]')
    for _ in range(2):
        succeed("export", "own", "out")
    assert names("out") == {export_files.RECORD, "README.md", "a.pt", "adapter_config.json", "c.pt"}
    put("names.json", b'["../beside.pt"]')
    succeed("export", "own", "other")
    assert Path("beside.pt").is_file()


@slow
def test_an_export_that_is_killed_at_any_moment_is_replaced_by_the_next(monkeypatch):
    succeed("export", "first", "out", "--shard-size=16KB")
    replace, copies = os.replace, []

    def copying(*args):
        copies.append(shutil.copytree("out", f"killed/{len(copies)}"))
        replace(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        succeed("export", "run", "out")
    assert len(copies) > 6
    for killed in copies:
        succeed("export", "run", killed)
        assert names(killed) == names("out")
