"""`data.chat_template` as `chatml` or another model, and a sample of the templates that TRL ships."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gacc.launcher.errors import InputError
from tests.recipes.data.chat.corpora import corpus_of, stretches, text_of
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.samples import write_rows

pytest.importorskip("transformers")

from tests import templates

GOOD = {"messages": [user("a"), assistant("red")]}


@pytest.fixture
def base(tmp_path):
    """A model whose tokenizer has no template, and no mark but its end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    (tmp_path / "base").mkdir()
    tokenizer.save(str(tmp_path / "base/tokenizer.json"))
    (tmp_path / "base/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return tmp_path / "base"


def test_chatml_writes_every_conversation_as_one_sequence(base, tmp_path):
    source = corpus_of(base, "unread", chat_template="chatml").tokenizer.chat_templates["default"]
    assert {outcome for _, outcome, _ in templates.outcomes(source, tmp_path)} == {"one sequence"}


def test_chatml_adds_the_marks_that_the_tokenizer_lacks_and_the_run_keeps_them(base, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [GOOD])
    corpus = corpus_of(base, path, tmp_path / "run", chat_template="chatml")
    (chat,) = corpus.dataset("train")
    assert text_of(corpus, chat.ids.tolist()) == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nred<|im_end|>\n"
    assert (corpus.new_ids(), corpus.stop_ids()) == ({257, 258}, [258])
    assert "to which the template adds <|im_start|> <|im_end|>" in corpus.describe()["tokenizer"]
    (tmp_path / "run/checkpoints/step-1").mkdir(parents=True)
    for named in "chatml", None:
        assert corpus_of(base, path, tmp_path / "run", chat_template=named).fingerprint() == corpus.fingerprint()
    write_tokenizer(tmp_path / "other", TEMPLATES["gemma"])
    with pytest.raises(InputError, match="is not the template that"):
        corpus_of(base, path, tmp_path / "run", chat_template=str(tmp_path / "other")).dataset("train")


def test_chatml_opens_with_the_first_token_of_a_tokenizer_that_adds_one(tmp_path):
    write_tokenizer(tmp_path / "model", None)
    corpus = corpus_of(tmp_path / "model", write_rows(tmp_path / "a.jsonl", [GOOD]), chat_template="chatml")
    assert text_of(corpus, corpus.prompt("a")) == "<s><|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert not corpus.new_ids()


def test_another_models_template_comes_with_its_marks(base, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [GOOD])
    write_tokenizer(tmp_path / "other", TEMPLATES["gemma"])
    corpus = corpus_of(base, path, chat_template=str(tmp_path / "other"))
    assert stretches(corpus, corpus.dataset("train")[0]) == ["red<end_of_turn>"]
    assert [text_of(corpus, [id]) for id in sorted(corpus.new_ids())] == ["<start_of_turn>", "<end_of_turn>"]
    with pytest.raises(InputError, match=r"data\.chat_template=\S+base has no chat template"):
        corpus_of(base, path, chat_template=str(base)).dataset("train")
    with pytest.raises(InputError, match=r"data\.chat_template=\S+own\.jinja cannot be read"):
        corpus_of(base, path, chat_template=str(tmp_path / "own.jinja")).dataset("train")


REFUSED = {
    "qwen2_5": {"reasoning field"},
    "qwen3": set(),
    "qwen3_5_nothink": set(),
    "llama3_1": {"reasoning field", "two calls", "text beside a call"},
    "deepseek_r1_distill": {"one call", "two calls", "text beside a call"},
    "glm4_7": set(),
    "gemma4_v10": set(),
    "gptoss": {"two calls"},
    "mistral_medium_3_5": set(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_sample_of_real_templates(name, tmp_path):
    pytest.importorskip("trl")
    found = list(templates.outcomes(templates.shipped()[name], tmp_path))
    assert [each for each in found if each[1] == "WRONG"] == []
    assert {conversation for conversation, outcome, _ in found if outcome == "refused"} == REFUSED[name]
