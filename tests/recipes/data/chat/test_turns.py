"""Ids against `apply_chat_template`, and the trained tokens against what each style must give."""

import json

import pytest

from gacc.launcher.errors import InputError
from tests.recipes.data.chat.corpora import corpus_of, stretches
from tests.recipes.data.chat.styles import ENDS, TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.samples import edit_json, write_rows

transformers = pytest.importorskip("transformers")

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "<é>"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
NO_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {style: tmp_path_factory.mktemp(style) for style in TEMPLATES}
    for style, folder in found.items():
        write_tokenizer(folder, TEMPLATES[style], whole_breaks=True)
    return found


def trained(folder, tmp_path, messages, tools=None, theirs=None, **keys):
    """The trained stretches of a conversation, once its ids are known to be those of `transformers`."""
    corpus = corpus_of(folder, write_rows(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}]), **keys)
    (chat,) = corpus.dataset("train")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert chat.ids.tolist() == tokenizer.apply_chat_template(theirs or messages, tools=tools)["input_ids"]
    assert chat.ids.tolist().count(0) <= 1  # The first token is not added twice.
    return stretches(corpus, chat)


def replies(style, *texts):
    """What a style makes of replies that it does not rewrite, where the last ends the conversation."""
    texts = [" " + text if style == "mistral" else text for text in texts]
    texts[-1] = NO_THOUGHT + texts[-1] if style == "qwen3" else texts[-1]
    return [text + ENDS[style] for text in texts]


@pytest.mark.parametrize(
    ("style", "system"), [(style, []) for style in TEMPLATES] + [(x, [SYSTEM]) for x in TEMPLATES if x != "mistral"]
)
def test_replies_are_trained_from_after_the_header_through_the_end_token(folders, style, system, tmp_path):
    messages = [*system, user("red fox"), assistant("runs"), user("naïve 文字?"), assistant("1 🦊 sings")]
    assert trained(folders[style], tmp_path, messages) == replies(style, "runs", "1 🦊 sings")
    assert trained(folders[style], tmp_path, messages, train_on="last") == replies(style, "1 🦊 sings")


@pytest.mark.parametrize("style", TEMPLATES)
def test_content_that_quotes_headers_and_turns_is_not_taken_for_them(folders, style, tmp_path):
    first = [user("the hill"), assistant("the hill")]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folders[style])
    quote = tokenizer.apply_chat_template(first, tokenize=False).replace("<s>", "").replace(NO_THOUGHT, "").strip()
    marks = "9081726354 and 9081726355"
    messages = [*first, user(quote), assistant(quote), user(marks), assistant("the hill")]
    alone = [messages[0], assistant("the hill", weight=0), *messages[2:4]]  # There each turn is found alone.
    corpus = corpus_of(folders[style], write_rows(tmp_path / "a.jsonl", [{"messages": messages}, {"messages": alone}]))
    first, second = (stretches(corpus, sample) for sample in corpus.dataset("train"))
    # A reply that quotes a stop token has a sequence of its own, which comes first.
    assert sorted(first) == sorted(replies(style, "the hill", quote, "the hill"))
    assert second == replies(style, quote)


@pytest.mark.parametrize("style", ["llama3", "mistral", "gemma"])
def test_trimmed_content(folders, style, tmp_path):
    messages = [user(" a "), assistant("\n  red fox \n"), user("and"), assistant(" bird\n\n")]
    assert trained(folders[style], tmp_path, messages) == replies(style, "red fox", "bird")


def test_a_header_token_that_takes_in_the_spaces_after_it_is_not_trained(tmp_path):
    write_tokenizer(folder := tmp_path / "model", TEMPLATES["mistral"])
    content = json.loads((folder / "tokenizer.json").read_text())
    edit_json(folder / "tokenizer.json", added_tokens=[x | {"rstrip": True} for x in content["added_tokens"]])
    assert trained(folder, tmp_path, [user("a"), assistant("fox")]) == ["fox</s>"]


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("chatml", "<call>{function}</call><|im_end|>"),
        ("llama3", "{function}<|eom_id|>"),
        ("mistral", "[CALLS][{call}]</s>"),
    ],
)
def test_a_call_with_null_content_is_trained_and_its_result_is_not(folders, style, call, tmp_path):
    result = {"role": "tool", "content": "blue"}
    messages = [user("a"), assistant(None, tool_calls=[CALL]), result, assistant("bird"), user("a"), assistant("fox")]
    theirs = [turn | {"content": turn["content"] or ""} for turn in messages]
    texts = {"call": json.dumps(CALL, ensure_ascii=False), "function": json.dumps(CALL["function"], ensure_ascii=False)}
    wanted = [call.format(**texts), *replies(style, "bird", "fox")]
    assert trained(folders[style], tmp_path, messages, TOOLS if style == "chatml" else None, theirs) == wanted


@pytest.mark.parametrize("style", TEMPLATES)
def test_parts_are_joined_unless_the_template_reads_them(folders, style, tmp_path):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "fox"}]
    messages, text = [user(parts), assistant(parts)], "red fox" if style == "gemma" else "red\nfox"
    theirs = messages if style == "gemma" else [user(text), assistant(text)]
    assert trained(folders[style], tmp_path, messages, theirs=theirs) == replies(style, text)


def test_train_on_all_leaves_out_only_the_first_token_and_weight_0(folders, tmp_path):
    messages = [user("a"), assistant("red", weight=0), user("and"), assistant("blue")]
    assert trained(folders["mistral"], tmp_path, messages, train_on="all") == [
        "[INST] a[/INST]",
        "[INST] and[/INST] blue</s>",
    ]


def test_jinja_in_a_conversation_stays_text(folders, tmp_path):
    text = "{{ 7 * 7 }} {% raw %} {# x #} ${oc.env:HOME}"
    assert trained(folders["chatml"], tmp_path, [user(text), assistant(text)]) == replies("chatml", text)


def test_tools_choose_the_template_that_is_named_for_them(tmp_path):
    named = [{"name": "default", "template": TEMPLATES["gemma"]}, {"name": "tool_use", "template": TEMPLATES["chatml"]}]
    write_tokenizer(folder := tmp_path / "model", named)
    assert trained(folder, tmp_path, [user("a"), assistant("red")]) == replies("gemma", "red")
    assert trained(folder, tmp_path, [user("a"), assistant("red")], TOOLS) == replies("chatml", "red")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (
            "{{ raise_exception('No [bold]way') }}",
            r"a.jsonl, line 1: data.chat_template=\S+ fails on it: No \[bold\]way",
        ),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "line 1: .* fails on it: access to attribute"),
        ("{{ messages.append(1) }}", "line 1: .* fails on it: access to attribute 'append'"),
        ("one\n{% for %}", r"data.chat_template=\S+, line 2: not a valid Jinja template"),
        ("{{ messages[0].content }}", "line 1: .* does not write all the content of turn 2"),
    ],
)
def test_a_template_that_fails_is_named(folders, template, words, tmp_path):
    (tmp_path / "own.jinja").write_text(template)
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [user("a"), assistant("red")]}])
    with pytest.raises(InputError, match=words):
        corpus_of(folders["chatml"], path, chat_template=str(tmp_path / "own.jinja")).dataset("train")


def test_a_tokenizer_with_no_template_needs_a_file_however_that_was_saved(tmp_path):
    write_tokenizer(folder := tmp_path / "model", None)
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [user("a"), assistant("red")]}])
    with pytest.raises(InputError, match=r"has no chat template\. Set data\.chat_template to chatml"):
        corpus_of(folder, path).dataset("train")
    prints = set()
    for name, encoding, newline in ("clean", "utf-8", "\n"), ("windows", "utf-8-sig", "\r\n"):
        (tmp_path / name).write_text(TEMPLATES["gemma"], encoding, newline=newline)
        corpus = corpus_of(folder, path, chat_template=str(tmp_path / name))
        assert stretches(corpus, corpus.dataset("train")[0]) == replies("gemma", "red")
        prints.add(corpus.fingerprint())
    assert len(prints) == 1
