"""An export's tokenizer files are its source's, and every loader takes the trained ids from them."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from gacc.launcher.errors import InputError
from gacc.recipes.data.tokenizers import loading
from gacc.recipes.export import chat_templates, export_tokenizer, tokenizer_check, tokenizer_class
from tests.cli import gacc_here
from tests.recipes.data import published
from tests.recipes.data.chat.corpora import corpus_of
from tests.recipes.data.chat.styles import conversations
from tests.recipes.data.corpora import corpus, saved
from tests.recipes.data.published import TEMPLATE, TEXT
from tests.recipes.samples import edit_json, write_model, write_rows

transformers = pytest.importorskip("transformers")

RUN = ("train.steps=1", "batch.size=2", "device=cpu", "ops.backend=torch", "run.dir=run")
MARKS = [tokenizers.AddedToken(text, special=True, normalized=False) for text in ("<|im_start|>", "<|im_end|>")]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder):
    """The content of the files that are not the model's."""
    others = ("config.json", "generation_config.json", "adapter_config.json", "README.md")
    paths = [path for path in Path(folder).rglob("[!.]*") if path.is_file() and path.suffix != ".safetensors"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.name not in others}


def changed_files():
    before, after = files("model"), files("out")
    return {name for name in before | after if before.get(name) != after.get(name)}


def read(path):
    return json.loads(Path(path).read_bytes())


def changed_settings():
    before, after = read("model/tokenizer_config.json"), read("out/tokenizer_config.json")
    assert before.keys() <= after.keys()
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def written(kind="llama", style="causal", added=(), adapter=False, **keys):
    """Writes the tokenizer of `model/` into `out/` as an export does, checks its ids, and returns it."""
    config = {"model_type": kind} | ({"type_vocab_size": 2} if kind == "bert" else {})
    for folder in ("model",) if adapter else ("model", "out"):
        saved(Path(folder), "config.json", json.dumps(config))
    Path("out").mkdir(exist_ok=True)
    made = corpus(None, style, pretrained="model", **{"tokenizer": None} | keys)
    made.preprocessor._tokenizer = made.tokenizer.with_added(added)
    export_tokenizer.write_tokenizer(made, config, Path("out"), None, False)
    assert_gives_the_ids_of(made.tokenizer)
    return made.tokenizer


def assert_gives_the_ids_of(trained, **options):
    texts = [TEXT, *tokenizer_check.probes(trained)]
    expected = [trained.backend.encode(text).ids for text in texts]
    assert transformers.AutoTokenizer.from_pretrained("out", **options)(texts).input_ids == expected
    assert [each.ids for each in tokenizers.Tokenizer.from_file("out/tokenizer.json").encode_batch(texts)] == expected
    assert [loading.load("out", "key").backend.encode(text).ids for text in texts[:2]] == expected[:2]


@pytest.mark.parametrize("adapter", [False, True], ids=["model", "adapter"])
def test_the_files_of_a_sentencepiece_source_keep_their_bytes(adapter):
    published.pieces(Path("model"), chat_template=TEMPLATE, add_bos_token=True)
    saved(Path("model"), "added_tokens.json", "{}")
    written(adapter=adapter)
    assert files("out") == files("model") and "tokenizer.model" in files("out")


def test_so_do_those_of_bert_which_name_no_class():
    published.words(Path("model"), do_lower_case=True)
    written("bert", "masked")
    assert files("out") == files("model")


def test_with_no_config_json_beside_them_they_get_a_class():
    published.words(Path("model"))
    written("bert", "masked", adapter=True)
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    assert theirs.mask_token == "[MASK]" and "token_type_ids" in theirs("a", "a")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_digits_are_split_as_the_file_says_and_not_as_its_class_would(kind):
    source = published.digits(Path("model"))
    assert written(kind).encode([TEXT])[0].tolist() == source.encode(TEXT).ids
    assert transformers.AutoTokenizer.from_pretrained("model")(TEXT).input_ids != source.encode(TEXT).ids
    assert changed_files() == {"tokenizer_config.json"}
    # In `transformers` 4 the generic class gives token types, which `generate` refuses.
    names = ["input_ids", "attention_mask"]
    assert changed_settings() == {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}


def test_so_is_the_space_after_a_special_token():
    source = published.pieces(Path("model"), prepends=True)
    assert written().backend.encode("</s>the film").tokens == source.encode("</s>the film").tokens
    assert changed_files() == {"tokenizer_config.json"}


@pytest.mark.parametrize(
    ("write", "kind", "option", "tokens"),
    [
        (published.digits, "llama", {"add_prefix_space": True}, "Ġ The"),
        (published.digits, "llama", {"add_bos_token": True}, "<|endoftext|> T he"),
        (published.pieces, "llama", {"add_bos_token": False, "add_eos_token": True}, "▁The </s>"),
        (published.pieces, "llama", {"add_prefix_space": False}, "<s> T he"),
        (published.pieces, "llama", {"add_prefix_space": False, "prepends": True}, "<s> T he"),
        (published.words, "bert", {"do_lower_case": False, "add_bos_token": False}, "[CLS] The [SEP]"),
    ],
)
def test_an_option_that_the_settings_set_overrides_the_file(write, kind, option, tokens):
    source = write(Path("model"), **option)
    found = written(kind).backend.encode("The").tokens
    assert found != source.encode("The").tokens and "".join(found) == tokens.replace(" ", "")


@pytest.mark.parametrize(
    ("write", "kind", "how", "option"),
    [
        (published.words, "bert", {"lowercase": False}, {"do_lower_case": False}),
        (published.pieces, "llama", {"first": None}, {"add_bos_token": False}),
        (published.pieces, "llama", {"scheme": "never"}, {"add_prefix_space": False}),
    ],
)
def test_a_classs_default_does_not_and_is_set_right_for_the_loaders_that_obey_it(write, kind, how, option):
    source = write(Path("model"), **how)
    assert written(kind).backend.encode(TEXT).ids == source.encode(TEXT).ids
    assert changed_settings() == option


@pytest.mark.parametrize("listed", [{}, {"added_tokens_decoder": ...}], ids=["listed", "older"])
@pytest.mark.parametrize("write", [published.pieces, published.digits])
def test_added_tokens_reach_every_file_that_lists_them(write, listed):
    size = write(Path("model"), **listed).get_vocab_size()
    saved(Path("model"), "added_tokens.json", "{}")
    assert written(added=MARKS).size == size + 2
    assert changed_files() == {"tokenizer.json", "tokenizer_config.json", "added_tokens.json"}
    assert read("out/added_tokens.json") == {"<|im_start|>": size, "<|im_end|>": size + 1}
    assert changed_settings()["added_tokens_decoder"][str(size + 1)]["content"] == "<|im_end|>"


@pytest.mark.parametrize("name", ["other", "other/tokenizer.json", "bytes"])
def test_another_tokenizer_leaves_nothing_of_the_models_own(name):
    published.pieces(Path("model"))
    saved(Path("model"), "chat_template.jinja", TEMPLATE)
    saved(Path("model"), "chat_template.json", json.dumps({"chat_template": TEMPLATE}))
    shutil.copytree("model", "out")
    published.digits(Path("other"))
    written(tokenizer=name)
    assert files("out").keys() == (
        {"tokenizer.json", "tokenizer_config.json"} if name == "bytes" else {*files("other")}
    )


@pytest.mark.parametrize("trusted", [None, True])
def test_a_type_whose_class_transformers_forces_on_any_tokenizer(trusted, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.syspath_prepend("modules")
    published.pieces(Path("model"))
    assert_gives_the_ids_of(written("qwen2"), trust_remote_code=trusted)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_with_no_transformers_to_ask_no_class_is_relied_on(kind, monkeypatch):
    monkeypatch.setattr(tokenizer_class, "find_spec", lambda name: None)
    published.digits(Path("model"))
    written(kind)
    assert changed_settings()["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_an_export_that_cannot_be_made_right_is_refused(monkeypatch):
    published.digits(Path("model"))
    saved(Path("model"), "config.json", "{}")
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    monkeypatch.setattr(loading, "from_transformers", lambda folder: theirs)
    with pytest.raises(InputError, match=r"gives other ids than were trained.*--plain"):
        written()


def test_a_file_with_a_byte_order_mark_is_exported_without():
    published.pieces(Path("model"))
    plain = files("model")
    for name in "tokenizer.json", "tokenizer_config.json":
        saved(Path("model"), name, plain[name].decode().encode("utf-16"))
    written()
    assert files("out") == plain


def test_files_that_are_only_named_like_a_tokenizers_stay_out_of_an_adapter(caplog):
    published.pieces(Path("model"), auto_map={"AutoTokenizer": ["tokenization_mine.Mine", None]})
    saved(Path("model"), "tokenization_mine.py", "FILES = {'vocab_file': 'mine.tiktoken'}")
    for name in "mine.tiktoken", "tokenization_test.py", "customers.vocab":
        saved(Path("model"), name, "")
    Path("out").mkdir()
    made = corpus(None, pretrained="model", tokenizer=None)
    export_tokenizer.write_tokenizer(made, {"model_type": "llama"}, Path("out"), None, False)
    assert files("model").keys() - files("out").keys() == {"tokenization_test.py", "customers.vocab"}
    assert "customers.vocab" in caplog.text


GREETING = [{"role": "user", "content": "the film"}]
SHOWS_VARIABLES = (
    "{% macro show() %}{{ value is defined }} {{ value | default(0) | tojson }}{% endmacro %}"
    "{{ show() }} {{ bos_token }} {{ documents | tojson }}"
)


def rendered(folder, template=None, **variables):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(GREETING, chat_template=template, tokenize=False, **variables)


@pytest.mark.parametrize("start", ["\n", "  {% if true %}\n a{% endif %}"], ids=["line break", "indented tag"])
def test_the_exported_template_defaults_to_the_trained_variables(start):
    published.pieces(Path("model"), chat_template=start + SHOWS_VARIABLES)
    saved(Path("model"), "config.json", "{}")
    shutil.copytree("model", "out")
    value = [False, None, -1, 1e-07, {"a": {"b": '"it\'s" \\n\r\n\t\x07 %} {{ é 🙂 \u2028'}}]
    trained = {"value": value, "bos_token": "", "documents": [{"text": "red"}]}
    made = corpus_of(Path("model"), "rows.jsonl", template_args=trained | {"unset": None})
    chat_templates.write_templates(made, Path("out"))

    assert rendered("out") == rendered("model", **trained) != rendered("model")
    request = {"value": False, "bos_token": "[", "documents": []}
    assert rendered("out", **request) == rendered("model", **request)
    assert rendered("out", read("out/tokenizer_config.json")["chat_template"]) == rendered("out")


def model_with(write, **settings):
    size = write(Path("tokenizer"), **settings).get_vocab_size()
    write_model("model", "llama", vocab_size=size, max_position_embeddings=512)
    shutil.copytree("tokenizer", "model", dirs_exist_ok=True)


def gacc(*words):
    done = gacc_here(*words)
    assert done.status == 0, done.err


def train(*keys):
    rows = write_rows(Path("rows.jsonl"), conversations(8))
    gacc("train", "+recipe=sft", "model.pretrained=model", f"data.path={rows}", *RUN, *keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "flags"),
    [(["lora.rank=null"], []), (["lora.rank=2", "data.tokenizer=tokenizer"], []), (["lora.rank=2"], ["--adapter"])],
    ids=["whole", "merged", "adapter"],
)
def test_a_run_exports_the_files_once_they_are_gone(keys, flags):
    model_with(published.pieces, chat_template=TEMPLATE)
    expected = files("model")
    train(*keys)
    shutil.rmtree("tokenizer")
    for name in expected:
        Path("model", name).unlink()
    if keys == ["lora.rank=null"]:
        shutil.rmtree("model")
    gacc("train", "run.dir=run", "train.steps=2")
    gacc("export", "run", "out", *flags)
    assert files("out") == expected


@pytest.mark.slow
def test_every_copy_of_the_chat_template_is_the_trained_one():
    model_with(published.pieces, chat_template="{{ 1 }}")
    saved(Path("model"), "additional_chat_templates/tool_use.jinja", "{{ 2 }}")
    saved(Path("model"), "chat_template.json", json.dumps({"chat_template": "{{ 3 }}"}))
    saved(Path(), "mine.jinja", TEMPLATE)
    train("data.chat_template=mine.jinja")
    gacc("export", "run", "out")
    assert changed_settings() == read("out/chat_template.json") == {"chat_template": TEMPLATE}
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE


@pytest.mark.slow
def test_a_model_and_an_adapter_carry_the_runs_template_args_and_a_later_run_overrides_them():
    template = "{% if terse is defined and terse %}the {% endif %}" + TEMPLATE
    model_with(published.pieces, chat_template=template)
    saved(Path("model"), "additional_chat_templates/tool_use.jinja", template)
    saved(Path("model"), "chat_template.jinja", template)
    saved(Path("model"), "chat_template.json", json.dumps({"chat_template": template}))
    train("data.template_args.terse=true", "lora.rank=2")
    gacc("export", "run", "adapter", "--adapter")
    gacc("export", "run", "out")
    terse = rendered("model", terse=True)
    assert rendered("out") == rendered("adapter") == rendered("out", "tool_use") == terse != rendered("model")
    assert rendered("out", read("out/chat_template.json")["chat_template"]) == terse
    assert rendered("out", terse=False) == rendered("model")

    train("model.pretrained=out", "data.template_args.terse=false", "run.dir=later")
    gacc("export", "later", "again")
    assert rendered("again") == rendered("model") and rendered("again", terse=True) == terse


@pytest.mark.slow
def test_the_tokens_that_chatml_adds_are_the_runs_under_any_name_for_its_tokenizer():
    model_with(published.pieces)
    size = read("model/config.json")["vocab_size"]
    train("data.chat_template=chatml", "lora.rank=2")
    gacc("train", "run.dir=run", "train.steps=2", "data.tokenizer=tokenizer")
    for flags in [], ["--adapter"]:
        shutil.rmtree("out", ignore_errors=True)
        gacc("export", "run", "out", *flags)
        trained = loading.load("run", "key")
        assert trained.encode(["<|im_start|><|im_end|>"])[0].tolist() == [size, size + 1]
        assert_gives_the_ids_of(trained)
        assert files("out")["tokenizer.model"] == files("model")["tokenizer.model"]
        assert read("out/added_tokens.json") == {"<|im_start|>": size, "<|im_end|>": size + 1}


@pytest.mark.slow
def test_a_run_of_a_release_keeps_its_way_to_split_and_exports_its_sources_files():
    model_with(published.digits, chat_template=TEMPLATE)
    rebuilt = transformers.AutoTokenizer.from_pretrained("model")
    rebuilt.backend_tokenizer.save("model/tokenizer.json")  # What the releases took the files for.
    train("lora.rank=null")
    shutil.copy("tokenizer/tokenizer.json", "model")
    shutil.rmtree("run/tokenizer/source")
    edit_json(Path("run/tokenizer/settings.json"), rules=3)
    gacc("eval", "run.dir=run", "data.tokenizer=model")
    gacc("export", "run", "out")
    assert transformers.AutoTokenizer.from_pretrained("out")(TEXT).input_ids == rebuilt(TEXT).input_ids
    assert tokenizers.Tokenizer.from_file("out/tokenizer.json").encode(TEXT).ids == rebuilt(TEXT).input_ids
    assert changed_files() == {"tokenizer.json"}
