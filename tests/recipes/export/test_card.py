"""An export's model card tells how the model was made, and nothing private."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
from markdown_it import MarkdownIt

from gacc.launcher.checkpoint import manifest
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.load import to_dict
from gacc.recipes.export.card import names
from gacc.recipes.export.card.page import model_card
from gacc.recipes.export.card.settings import Settings
from tests.cli import gacc_here

TESTS = Path(__file__).parents[2]
CHAT_RUN = TESTS / "recipes/rules-2-chat/run"
SAVED = manifest.read(CHAT_RUN / "checkpoints/step-2")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("out").mkdir()


def saved_with(*overrides):
    composer = Composer()
    config = composer.validate(composer.compose(overrides))
    return SAVED.model_copy(update={"config": to_dict(config), "batch_size": config.batch_size(1)})


def card_of(saved, run=None, ema=False):
    return model_card(saved, run, Path("out"), ema=ema, dtype=None)


def metadata(card):
    return yaml.safe_load(card.split("---\n")[1])


def command_in(card):
    (block,) = (token for token in MarkdownIt().parse(card) if token.type == "fence")
    return shlex.split(block.content.replace("\\\n", ""))[2:]


@pytest.mark.parametrize(
    "typed",
    [
        "+recipe=sft model.pretrained=base data.path=a.jsonl lora.rank=8 lora.targets=[q_proj,*.v_proj] train.steps=90 "
        "optimizer=muon optimizer.lr_multipliers={*.norm:0.5} schedule.warmup_steps=10 "
        "data.template_args.enable_thinking=false model.config.rope_scaling.rope_type=yarn",
        "+recipe=llama model.pretrained=base data.tokenizer=bytes data.mix.a.path=1e3 data.mix.b.path=b,c "
        "data.mix.b.weight=3 train.epochs=2 clip.max_norm=null eval.metric=accuracy eval.mode=min batch.size=32",
        "task._target_=gacc.recipes.llama.LlamaTask task.model=${model} task.data=${data} model.layers=3 seed=4",
    ],
    ids=["sft", "mix", "no recipe"],
)
def test_the_command_composes_to_the_settings_of_the_run(typed):
    saved = saved_with(*typed.split(), "sharding.stage=3")
    words = command_in(card_of(saved))
    assert Settings(saved_with(*words), None).values == Settings(saved, None).values
    assert len(words) <= len(typed.split()) + 1 and "sharding.stage=3" not in words


def test_a_card_has_no_sample_no_local_path_and_no_secret():
    shipped = saved_with(
        *("+recipe=distill", "model.pretrained=/PRIVATE/base", "task.teacher=PRIVATE/teacher"),
        *("data.path=/PRIVATE/rows.jsonl", "data.eval_path=hf:PRIVATE/held@test", "data.cache_dir=/PRIVATE"),
        *("data.chat_template=/PRIVATE/t.jinja", "eval.prompts=[PRIVATE]", "checkpoint.init_from=/PRIVATE/first"),
        *("data.template_args={system:PRIVATE,ages:{PRIVATE:3},age:31337}", "run.dir=/PRIVATE/run"),
        *("slurm.account=PRIVATE", "slurm.setup=export A=PRIVATE", "log.wandb=PRIVATE"),
        *("logger={_target_:my.Log,url:PRIVATE}", "callbacks.a={_target_:my.Hook,chat:31337}"),
    )
    card = card_of(shipped)
    assert "PRIVATE" not in card and "31337" not in card and "base_model" not in metadata(card)
    public = {"model.pretrained=base", "task.teacher=teacher", "data.path=rows.jsonl", "data.template_args.system=???"}
    assert public | {'data.eval_path="hf:held@test"'} <= set(command_in(card))

    Path("PRIVATE.d").mkdir()
    Path("PRIVATE.d/rows.csv").touch()
    Path("modules.json").write_text(json.dumps([str(Path.cwd())]))
    own = saved_with(
        "task={_target_:my.Task,width:8,file:PRIVATE.d/rows.csv,note:PRIVATE,api_key:31337,rows:[31337],by:{PRIVATE:1}}",
        "optimizer={_target_:my.Optimizer,betas:PRIVATE}",
    )
    card = card_of(own, run=Path())
    assert "PRIVATE" not in card and "31337" not in card
    assert {"task._target_=my.Task", "task.width=8", "task.file=rows.csv", "task.note=???"} <= set(command_in(card))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("~/data/*.jsonl", "*.jsonl"),
        ("https://ann:word@host/a/rows.csv?signature=1", "rows.csv"),
        ("https://ann:wo/rd.x?y@host", None),
        ("https://host/share/abc123", None),
        ("Server=a;Password=b", None),
        ("C:\\Users\\ann\\rows.csv", None),
    ],
)
def test_a_path_is_cut_to_a_plain_name(path, name):
    assert names.base_name(path) == name


def test_hub_names_the_licence_and_the_exported_weights_scores_are_given():
    Path("hub/datasets--org--chats").mkdir(parents=True)
    Path("run/revisions").mkdir(parents=True)
    Path("run/revisions/org--base").write_text("a" * 40)
    Path("out/config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    Path("out/LICENSE").touch()
    terms = "\ufeff---\r\nlicense: other\r\nlicense_name: own-1.0\r\nlicense_link: LICENSE\r\ntags: [old]\r\n---\r\n"
    Path("out/BASE_MODEL_CARD.md").write_bytes(terms.encode())
    saved = saved_with("+recipe=sft", "model.pretrained=org/base", "data.path=hf:org/chats:short@train")
    saved.progress = Progress(step=7, evaluated=7, scores={"eval_loss": 1.25, "eval_ema_loss": 1.75})
    card = card_of(saved, Path("run"))
    assert metadata(card) == {
        "base_model": "org/base",
        "base_model_relation": "finetune",
        "datasets": ["org/chats"],
        "tags": ["gacc"],
        "license": "other",
        "license_name": "own-1.0",
        "license_link": "LICENSE",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
    }
    assert "| `hf:org/chats:short@train` | 5 |" in card and "1.25" in card and "1.75" not in card
    of_average = card_of(saved, ema=True)
    assert "1.75" in of_average and "1.25" not in of_average
    saved.progress.step = 8
    assert "not evaluated" in card_of(saved) and "1.25" not in card_of(saved)


def test_a_users_text_stays_text():
    name = "a|b `c``` <img src=x> [d](e) $(f)\n# g.txt"
    saved = saved_with("+recipe=gpt")
    saved.config["data"]["path"] = saved.config["task"]["data"]["path"] = f"/data/{name}"
    saved.config["data"]["text_field"] = saved.config["task"]["data"]["text_field"] = "```'$(f)"
    card = card_of(saved)
    html = MarkdownIt().enable("table").render(card)
    assert "<td><code>a|b `c``` &lt;img src=x&gt; [d](e) $(f)\\n# g.txt</code></td>" in html
    assert {"data.path=???", 'data.text_field="```\'$(f)"'} <= set(command_in(card))


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("recipes/rules-2/run", "| Training | `a` (50% of the mix), `b.jsonl` (50% of the mix) | 74 |"),
        ("launcher/checkpoint/format-1", "| Training | The task's own | 5 |"),
    ],
)
def test_the_export_of_a_released_run_has_a_card(run, expected):
    shutil.copytree(TESTS / run, "run")
    done = gacc_here("export", "run", "out")
    assert done.status == 0, done.err
    assert expected in Path("out/README.md").read_text()
    assert "gacc export run out --push NAME" in done.out


def test_every_stored_manifest_gives_a_card():
    for path in TESTS.glob("**/checkpoints/step-2"):
        assert "| Updates | 2 |" in card_of(manifest.read(path), path.parents[1])
