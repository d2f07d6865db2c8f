"""An export is its source folder with new weights."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from gacc.launcher.assembly.instantiate import make_task  # noqa: E402
from gacc.launcher.checkpoint import manifest  # noqa: E402
from gacc.launcher.io import run_folder  # noqa: E402
from gacc.recipes.backbones.hf.base import TransformersBackbone  # noqa: E402
from gacc.recipes.hf import HfTask  # noqa: E402
from gacc.recipes.hub import companions, config_file  # noqa: E402
from gacc.recipes.task import TextTask  # noqa: E402
from tests import chat_sweep  # noqa: E402
from tests.cli import gacc_forked, gacc_here, metrics, read_config  # noqa: E402
from tests.recipes import hub_models  # noqa: E402
from tests.recipes.hub_models import FILES, UNTRAINED, own_class, weights_in  # noqa: E402
from tests.recipes.samples import (  # noqa: E402
    WORDS,
    edit_json,
    edit_weights,
    load_export,
    reviews,
    write_model,
    write_rows,
    write_tokenizer,
)
from tests.sweep import unequal  # noqa: E402

slow = pytest.mark.slow
MODEL, OUT = Path("model"), Path("out")
IDS = torch.arange(6, 22)[None]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(recipe, *keys, rows=None, run="run", gacc=gacc_here):
    path = write_rows(Path("rows.jsonl"), rows or reviews(12, 0))
    given = ["model.pretrained=model", f"data.path={path}", f"data.eval_path={path}", "data.seq_len=16", "batch.size=2"]
    given += ["train.steps=1", "optimizer.lr=0.01", "schedule=constant", "schedule.warmup_steps=0", *keys]
    done = gacc("train", f"recipe={recipe}", "device=cpu", "ops.backend=torch", *given, f"run.dir={run}")
    assert done.status == 0, done.err
    return done


def export(*flags, out=OUT):
    done = gacc_here("export", "run", out, *flags)
    assert done.status == 0, done.err
    return done


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def untrained_in(folder):
    return {name: x for name, x in weights_in(folder).items() if name.startswith(UNTRAINED)}


def held_by(run):
    """The names of the model's tensors in a run's last checkpoint."""
    return list(manifest.read(run_folder.checkpoints(Path(run))[0]).tensors)


def logits_of(folder):
    model, report = own_class(folder).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model(input_ids=IDS).logits


def assert_is_the_source(source):
    """For an export in the source's dtype."""
    assert config_of(OUT) == config_of(source) | ({} if "torch_dtype" in config_of(source) else {"dtype": "bfloat16"})
    assert {name for name in files_of(source) if "safetensors" not in name} <= files_of(OUT)
    assert {name for name in files_of(OUT) if "safetensors" in name} == {"model.safetensors"}
    renamed = {"README.md": "BASE_MODEL_CARD.md"}
    assert {name: (OUT / renamed.get(name, name)).read_text() for name in FILES} == FILES
    ours, theirs = weights_in(OUT), weights_in(source)
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in theirs.items()}
    changed = unequal(ours, theirs)
    assert changed and not any(name.startswith(UNTRAINED) for name in changed)


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("hf", "olmo2"),
        ("hf", "qwen3_5"),
        pytest.param("llama", "llama", marks=slow),
        *(pytest.param("hf", kind, marks=slow) for kind in ("llama", "gemma3", "qwen3_moe", "qwen3_5_moe")),
    ],
)
def test_an_export_has_the_files_keys_and_names_of_a_source_that_is_gone(recipe, kind, caplog):
    hub_models.write(MODEL, kind)
    done = train(recipe)
    source = MODEL.rename("moved")
    export("--dtype", "bf16")
    assert_is_the_source(source)
    assert not any("vis" in name or "projector" in name for name in held_by("run"))
    assert "no place for" not in done.out and "tower" not in done.out + caplog.text


@slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_an_adapter_and_its_merged_export_give_the_trained_loss_in_the_sources_own_class(kind):
    peft = pytest.importorskip("peft")
    hub_models.write(MODEL, kind)
    Path("t.jinja").write_text(chat_sweep.TEMPLATE)
    rows = [{"prompt": "a story", "completion": row["text"]} for row in reviews(12, 0)]
    train("sft", "data.chat_template=t.jinja", "lora.rank=2", "lora.also_train=[layers.0.input_layernorm]", rows=rows)
    assert not Path("run/pretrained/original/model.safetensors").exists()
    export()
    export("--adapter", out="adapter")
    assert not unequal(untrained_in(OUT), untrained_in(MODEL)) and weights_in(OUT).keys() == weights_in(MODEL).keys()

    base = own_class(MODEL).from_pretrained(MODEL, dtype=torch.float32)
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    adapted = [*settings["target_modules"], *settings["modules_to_save"]]
    assert "model.language_model.embed_tokens" in settings["trainable_token_indices"]
    assert all(name.startswith("model.language_model.") and base.get_submodule(name) for name in adapted)
    chats = make_task(read_config(Path("run/config.yaml"))).dataset("eval")
    before = chat_sweep.mean_loss(base, chats)
    peft.PeftModel.from_pretrained(base, "adapter")
    reported = metrics(Path("run"))[-1]["eval_loss"]
    assert abs(before - reported) > 0.01
    automatic = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
    for model in base.eval(), automatic, own_class(OUT).from_pretrained(OUT):
        assert chat_sweep.mean_loss(model, chats) == pytest.approx(reported, abs=1e-4)


@slow
def test_towers_outlast_sharded_ranks_a_branch_and_a_start_from_another_run():
    hub_models.write(MODEL, "gemma3")
    train("hf", "launch.nproc=2", "sharding.stage=3", run="first", gacc=partial(gacc_forked, cwd=Path.cwd()))
    train("hf", "checkpoint.init_from=first", run="whole")
    train("hf", "checkpoint.init_from=first", "lora.rank=2", run="adapted")
    source = MODEL.rename("moved")
    assert gacc_here("train", "checkpoint.branch_from=whole", "run.dir=branch", "train.steps=2").status == 0
    for run in "first", "whole", "adapted", "branch":
        Path(run).rename("run")
        export("--dtype", "bf16")
        assert_is_the_source(source)
        shutil.rmtree("run")


@slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_run_that_kept_nothing_of_its_source_resumes_and_exports(kind, monkeypatch, caplog):
    """A release trained Gemma 3 with its tower in the model, and Qwen3.5 as its text model."""
    hub_models.write(MODEL, kind)
    with monkeypatch.context() as patch:
        patch.delattr(TextTask, "keep_source")
        patch.setattr(TransformersBackbone, "without_towers", lambda self, spec, model: model)
        train("hf")
    assert (done := gacc_here("train", "run.dir=run", "train.steps=2")).status == 0, done.err
    assert any("vision" in name for name in held_by("run")) == (kind == "gemma3")
    export("--dtype", "bf16")
    assert_is_the_source(MODEL)

    whole = logits_of(OUT)
    shutil.rmtree(MODEL)
    export("--dtype", "bf16")
    assert ("this is its text model" in caplog.text) == (kind == "qwen3_5")
    torch.testing.assert_close(logits_of(OUT), whole)


@slow
def test_only_the_keys_that_training_changed_are_rewritten():
    hub_models.write(MODEL, "qwen3_5")
    write_tokenizer(MODEL, "[CLS]", added=["[E1]"])
    rows = [{"text": f"[E1] {row['text']}"} for row in reviews(12, 0)]
    train("hf", "model.dropout=0.1", rows=rows)
    export()
    text = hub_models.QWEN_3_5 | {"dtype": "float32"}
    changed = {"text_config": text | {"vocab_size": len(WORDS) + 1, "attention_dropout": 0.1}}
    assert config_of(OUT) == config_of(MODEL) | changed | {"dtype": "float32"}
    assert not unequal(untrained_in(OUT), untrained_in(MODEL)) and logits_of(OUT).size(-1) == len(WORDS) + 1


@slow
@pytest.mark.parametrize(("kind", "head"), [("gemma3", "language_model.lm_head"), ("qwen3_5", "lm_head")])
def test_a_merged_adapter_on_a_tied_head_unties_it_for_every_loader(kind, head):
    hub_models.write(MODEL, kind)
    train("hf", "lora.rank=2", "lora.targets=[lm_head]")
    export()
    config = config_of(OUT)
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False
    assert weights_in(OUT).keys() - weights_in(MODEL).keys() == {f"{head}.weight"}
    assert (logits_of(OUT) - logits_of(MODEL)).abs().max() > 0.01


@slow
def test_a_classifier_keeps_the_tower_and_drops_the_head_that_it_replaced():
    hub_models.write(MODEL, "qwen3_5")
    train("classify")
    export()
    assert not any("visual" in name for name in held_by("run"))
    assert weights_in(OUT).keys() == {name for name in weights_in(MODEL) if name[:4] != "mtp."} | {"score.weight"}
    model, _ = load_export(OUT, "AutoModelForSequenceClassification")
    assert model.config.architectures == ["Qwen3_5ForSequenceClassification"] and "liked" in model.config.label2id


@slow
def test_a_subclass_with_its_own_loss_keeps_the_tower_in_its_model():
    class WithImages(HfTask):
        def loss(self, model, batch): ...

    hub_models.write(MODEL, "gemma3")
    keys = {"pretrained": "model"}, {"path": write_rows(Path("rows.jsonl"), reviews(12, 0)), "seq_len": 16}
    assert WithImages(*keys).model().model.vision_tower is not None
    assert HfTask(*keys).model().model.vision_tower is HfTask(*keys).blank_model().model.vision_tower is None


def as_in_old_files(weights):
    """BERT's files on the hub have older names for the norms, a pooler and a second head."""
    extra = {"bert.pooler.dense.weight": torch.randn(16, 16), "cls.seq_relationship.bias": torch.randn(2)}
    return {name.replace("LayerNorm.weight", "LayerNorm.gamma"): x for name, x in (weights | extra).items()}


def without_the_prefix(weights):
    """GPT-2's have only the body, with a mask in each block."""
    return {name.removeprefix("transformer."): x for name, x in weights.items()} | {"h.0.attn.bias": torch.ones(1, 1)}


def with_the_tied_head(weights):
    return weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone(), "mtp.fc.weight": torch.ones(2)}


@slow
@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize(
    ("recipe", "kind", "change"),
    [("bert", "bert", as_in_old_files), ("gpt", "gpt2", without_the_prefix), ("llama", "llama", with_the_tied_head)],
)
def test_every_stored_tensor_comes_back_under_its_own_name(recipe, kind, change, is_native):
    write_model(MODEL, kind, tie_word_embeddings=True)
    edit_weights(MODEL, change)
    train(recipe if is_native else "hf", "optimizer.lr=0", "model.dropout=null")
    source = MODEL.rename("moved")
    export()
    assert not unequal(weights_in(OUT), weights_in(source))
    assert config_of(source).items() <= config_of(OUT).items()
    assert config_of(OUT).keys() - config_of(source).keys() <= {"rope_theta", "rope_scaling"}


@slow
@pytest.mark.parametrize(("recipe", "head"), [("gpt", "decoder"), ("hf", "lm_head")])
def test_a_bare_body_that_gets_a_head_gets_its_prefix(recipe, head):
    write_model(MODEL, "gpt2")
    edit_weights(MODEL, without_the_prefix)
    train(recipe, "lora.rank=2", f"lora.targets=[{head}]", "model.dropout=null")
    export()
    assert weights_in(OUT).keys() == {f"transformer.{name}" for name in weights_in(MODEL)} | {"lm_head.weight"}
    assert config_of(OUT) == config_of(MODEL) | {"tie_word_embeddings": False}


@slow
def test_the_tables_of_an_unused_layer_grow_with_the_vocabulary():
    write_model(MODEL, "llama")
    table = torch.randn(len(WORDS), 16)
    edit_weights(MODEL, lambda weights: weights | {"model.layers.2.shared_head.head.weight": table})
    write_tokenizer(MODEL, added=["[E1]"])
    train("llama", rows=[{"text": f"[E1] {row['text']}"} for row in reviews(12, 0)])
    export()
    grown = weights_in(OUT)["model.layers.2.shared_head.head.weight"]
    torch.testing.assert_close(grown, torch.cat([table, table.mean(0, keepdim=True)]))


GOES = ["LICENSE.txt", "NOTICE", "USE_POLICY.md", "tekken.json", "MODEL_LICENSE", "THIRD_PARTY_NOTICES", "CITATION.cff"]
GOES += ["tokenizer.model.v3", "special_tokens_map.json", "added_tokens.json", "additional_chat_templates/a.jinja"]
GOES += ["License.md", "LICENSE-2.0", "LICENSE-Llama.txt", "processor_config.json", "sentence_xlm-roberta_config.json"]
ONLY_FROM_THE_HUB = ["notes.md", "README_old.md", "todo.txt", "settings.json", "deploy.yaml", "run.py", "me.png"]
ONLY_FROM_THE_HUB += ["drivers_license.pdf", "license_plates.csv", "churn.model", "1_first_try/config.json"]
STAYS = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "tf_model.h5", "m.gguf"]
STAYS += ["flax_model.msgpack", "onnx/model.onnx", "onnx/config.json", "original/params.json", "quantize_config.json"]
STAYS += ["optimizer.pt", "trainer_state.json", "training_args.bin", "checkpoint-9/config.json", "runs/a/config.yaml"]
STAYS += [".git/config", ".env", ".hidden.json", ".gacc-export.json", "hf_token.txt", "credentials.json", "a.pem"]
STAYS += ["secrets.yaml", "API_KEY.txt", "train.jsonl", "train.csv", "adapter_config.json", "slurm-1.out"]


def write_files(texts):
    for name, text in texts.items():
        (MODEL / name).parent.mkdir(parents=True, exist_ok=True)
        (MODEL / name).write_text(text)


def copied(**options):
    paths, _ = companions.files_in(MODEL, **options)
    return {path.relative_to(MODEL).as_posix() for path in paths}


def test_which_files_go_along():
    write_files(dict.fromkeys((*GOES, *ONLY_FROM_THE_HUB, *STAYS), "{}"))
    (MODEL / "upload.py").write_text(f"login('hf_{'aB3' * 11}x')")
    Path("token").write_text("a login")
    (MODEL / "README.md").symlink_to("../token")
    with (MODEL / "corpus.txt").open("wb") as file:
        file.truncate(200 * 10**6)
    assert copied() == set(GOES)
    assert copied(from_hub=True) == {*GOES, *ONLY_FROM_THE_HUB}


def test_a_local_file_goes_along_if_one_of_the_models_refers_to_it():
    Path("outside.py").write_text("")
    classes = {"AutoModel": "modeling_mine.Mine", "AutoConfig": f"{Path('outside').absolute()}.Config"}
    referred_to = {
        "config.json": json.dumps({"text_config": {"auto_map": classes}, "_name_or_path": "notes.md"}),
        "modeling_mine.py": "from .layers import Block\nfrom . import rotary\nfrom .parts.norm import Norm\nimport os",
        "layers.py": "from .modeling_mine import Mine",
        "rotary.py": "this does not parse",
        "parts/norm.py": "",
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_mine.Mine", None]}}),
        "tokenization_mine.py": "FILES = {'vocab_file': 'mine.tiktoken'}",
        "mine.tiktoken": "",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": ".."}]),
        "1_Pooling/config.json": "{}",
        "README.md": "![Loss](./training_loss.png) [Terms](Community%20License.pdf) [Notes](notes.md)",
        "training_loss.png": "",
        "Community License.pdf": "",
    }
    others = ["notes.md", "modeling_old.py", "os.py", "other.tiktoken", "me.png", "2_Dense/config.json", "drafts/a.md"]
    write_files(referred_to | dict.fromkeys(others, ""))
    Path("config.json").write_text("{}")
    assert copied() == set(referred_to)
    _, left_out = companions.files_in(MODEL)
    assert set(left_out) == {MODEL / name for name in (*others[:-1], "drafts")}


@pytest.mark.parametrize(
    "kept", ["the model's files", pytest.param("all files", marks=slow), pytest.param("nothing", marks=slow)]
)
def test_a_users_own_files_stay_out_of_an_export_and_are_named(kept, caplog):
    write_model(MODEL, "llama")
    private = ["notes.md", "tokenization_test.py", "discount.codes"]
    write_files(dict.fromkeys([*private, "LICENSE"], "Some words."))
    train("llama")
    if kept == "all files":
        shutil.copy(MODEL / "notes.md", "run/pretrained/original/files")
        Path("run/pretrained/original/left_out.json").unlink()
    if kept == "nothing":
        shutil.rmtree("run/pretrained/original")
    caplog.clear()
    export()
    assert "LICENSE" in files_of(OUT) and files_of(OUT).isdisjoint(private)
    warnings = " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert all(f"{name} (no part of the model)" in warnings for name in private)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("deploy.py", f"client = OpenAI('sk-proj-{'a1B2' * 12}')", "may hold a secret"),
        ("kaggle.json", json.dumps({"username": "ann", "key": "ab12" * 8}), "may hold a secret"),
        ("logging.yaml", f"api_key: {'ab12' * 10}", "may hold a secret"),
        ("settings.json", '{"db_password": "a-long-word"}', "may hold a secret"),
        ("store.yaml", "url: postgres://ann:a-long-word@localhost/db", "may hold a secret"),
        ("log.md", "a line\n" * 150_000 + f"hf_{'aB' * 17}", "may hold a secret"),
        ("test.json", '{"rows": []}', "may be data"),
        ("customers.json", '[{"name": "Ann"}]', "may be data"),
        ("customers.json", '{"name": "Ann"}\n{"name": "Bob"}\n', "may be data"),
        ("letters.txt", "Dear Ann,\n" * 2000, "may be data"),
        ("speakers.pt", "", "no part of the model"),
        ("README.md", f"hf_hub_download(token='hf_{'x' * 34}', password='<yours>')", None),
        ("modeling_mine.py", "key = self.k_proj(x)\npassword = os.environ['PASSWORD']", None),
        ("modules.json", '[{"idx": 0}]', None),
        ("merges.txt", "a b\n" * 5000, None),
        ("LICENSE.txt", "Terms.\n" * 5000, None),
    ],
    ids=lambda value: str(value)[:16],
)
def test_secrets_and_data_are_known_by_their_content(name, text, reason):
    MODEL.mkdir()
    (MODEL / name).write_text(text)
    expected = ([], {MODEL / name: reason}) if reason else ([MODEL / name], {})
    assert companions.files_in(MODEL, from_hub=True) == expected


@slow
@pytest.mark.parametrize("was_kept", [True, False])
def test_the_data_of_a_resume_stays_behind_in_an_export_from_another_folder(was_kept, monkeypatch):
    hub_models.write(MODEL, "llama")
    (MODEL / "notes.txt").write_text(" ".join(WORDS[6:] * 9))
    (MODEL / "speakers.pt").write_text("")
    done = train("llama")
    assert "speakers.pt (no part of the model)" in done.out + done.err
    train("llama", "data.path=model/notes.txt", "checkpoint.allow_new_data=true", "train.steps=2")
    if not was_kept:
        shutil.rmtree("run/pretrained/original")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert gacc_here("export", "../run", OUT).status == 0
    assert "LICENSE" in files_of(OUT) and "notes.txt" not in files_of(OUT)


def test_the_runs_data_and_stale_keys_stay_behind_and_a_users_readme_stays():
    hub_models.write(MODEL, "llama")
    edit_json(MODEL / "config.json", quantization_config={"quant_method": "fp8"})
    (MODEL / "notes.txt").write_text(" ".join(WORDS[6:] * 9))
    train("llama", "model.init=random", "data.path=model/notes.txt")
    OUT.mkdir()
    (OUT / "README.md").write_text("Mine.")
    export()
    assert (OUT / "README.md").read_text() == "Mine." and (OUT / "LICENSE").read_text() == FILES["LICENSE"]
    assert "notes.txt" not in files_of(OUT) and "quantization_config" not in config_of(OUT)


def test_only_the_dtypes_of_weights_are_rewritten():
    config = {"torch_dtype": None, "text_config": {"dtype": "bfloat16"}, "cache_config": {"dtype": "int8"}}
    config_file.write(Path(), config, torch.float32)
    assert config_of(Path()) == config | {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}


@slow
def test_damage_to_what_a_run_kept_of_its_source_is_named():
    hub_models.write(MODEL, "llama")
    train("llama")
    damage = {"pretrained/original/tensors.json": "{}", "tokenizer/source/tokenizer.json": "{"}
    for name, text in (damage | {"tokenizer/source/tokenizer_config.json": ""}).items():
        path = Path("run", name)
        whole = path.read_bytes()
        path.write_text(text)
        done = gacc_here("export", "run", OUT)
        assert done.status == 2 and name in done.err and not OUT.exists()
        path.write_bytes(whole)


@slow
def test_a_run_that_followed_its_source_to_another_place_exports_once_that_is_gone_too():
    hub_models.write(MODEL, "gemma3")
    train("hf")
    moved = MODEL.rename("moved").resolve()
    train("hf", f"model.pretrained={moved}", "train.steps=2")
    source = moved.rename("gone")
    export("--dtype", "bf16")
    assert_is_the_source(source)
