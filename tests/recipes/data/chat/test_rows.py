"""A row is put in a server's form, its marks are obeyed, and nothing in it vanishes."""

import json
from pathlib import Path

import pytest

from gacc.launcher.errors import InputError
from gacc.recipes.data.corpora import chat_corpus
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import Data
from tests.recipes.data.chat.corpora import corpus_of, replies_of, stretches, text_of
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.data.chat.test_forms import save
from tests.recipes.samples import write_rows

FUNCTION = {"name": "tide", "arguments": {"port": "Brest"}}
SCHEMA = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"default": None}}}}
TOOL = {"type": "function", "function": SCHEMA}
RESULT = {"role": "tool", "content": '{"at": 9}'}
CALLING = {"messages": [user("a"), assistant("", tool_calls=[{"type": "function", "function": FUNCTION}]), RESULT]}
CALLING["tools"] = [TOOL]
GOOD = {"messages": [user("a"), assistant("red")]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {style: tmp_path_factory.mktemp(style) for style in ("chatml", "llama3", "gemma")}
    for style, folder in found.items():
        write_tokenizer(folder, TEMPLATES[style], whole_breaks=True)
    return found


@pytest.fixture
def read(models, tmp_path):
    def read(*rows, style="chatml", **keys):
        corpus = corpus_of(models[style], write_rows(tmp_path / "a.jsonl", rows), **keys)
        corpus.dataset("train")
        return corpus

    return read


def learnt(corpus):
    return [stretches(corpus, sample) for sample in corpus.dataset("train")]


def calling(reply=None, result=RESULT, **fields):
    return {"messages": [user("a"), reply or CALLING["messages"][1], result], "tools": [TOOL]} | fields


@pytest.mark.parametrize(
    "row",
    [
        calling(assistant(None, tool_calls=[{"function": FUNCTION | {"arguments": '{"port":"Brest"}'}}])),
        calling(assistant(None, tool_calls=[FUNCTION])),
        calling(assistant(None, function_call=FUNCTION), RESULT | {"role": "function"}, tools=None, functions=[SCHEMA]),
        calling(assistant(None, tool_calls=[{"name": "tide", "input": FUNCTION["arguments"]}])),
        calling(tools=[{"name": "tide", "input_schema": SCHEMA["parameters"]}]),
        calling(tools=json.dumps([SCHEMA])),
        calling(tools=[{"type": "function", **SCHEMA}]),
        calling(tools=[SCHEMA | {"parameters": json.dumps(SCHEMA["parameters"])}]),
        calling(result=RESULT | {"content": {"at": 9}}),
    ],
)
def test_each_way_to_save_a_call_gives_a_servers_tokens(read, row):
    corpus = read(CALLING, row)
    first, second = corpus.dataset("train")
    assert second.ids.tolist() == first.ids.tolist()
    assert stretches(corpus, second) == ['<call>{"name": "tide", "arguments": {"port": "Brest"}}</call><|im_end|>']
    assert '[{"type": "function", "function": {"name": "tide"' in text_of(corpus, second.ids.tolist())


@pytest.mark.parametrize("arguments", ["' + call.function.arguments + '", "' ~ call.function.arguments ~ '"])
def test_a_template_that_writes_the_arguments_as_they_come_gets_json_text(read, tmp_path, arguments):
    template = TEMPLATES["chatml"].replace("' ~ call.function | tojson ~ '", f"' + call.function.name + ' {arguments}")
    (tmp_path / "own.jinja").write_text(template)
    assert learnt(read(CALLING, chat_template=str(tmp_path / "own.jinja"))) == [
        ['<call>tide {"port": "Brest"}</call><|im_end|>']
    ]


def test_a_template_that_reads_only_parts_gets_parts(read, tmp_path):
    template = TEMPLATES["chatml"].replace("(turn.content or '')", "turn.content | map(attribute='text') | join")
    (tmp_path / "own.jinja").write_text(template)
    assert read(GOOD, chat_template=str(tmp_path / "own.jinja")).fingerprint() == read(GOOD).fingerprint()


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "a\nhill", "response": "red"},
        {"prompt": "a\nhill", "response": "red", "reasoning": "off", "tools": "null", "system": float("nan")},
        {"messages": [user("a\nhill"), assistant(None, refusal="red")], "instruction": "a\nhill", "output": "red"},
        {"instruction": "a", "context": "hill", "response": "red", "category": "open qa"},
        {"messages": [user([{"type": "text", "value": "a\nhill"}]), assistant([{"type": "text", "value": "red"}])]},
        {
            "messages": [
                user("a\nhill", name="Ann", country="New Zealand"),
                assistant("red", id="x 1", text="red", toxic=False),
            ]
        },
        {"messages": [user("a\nhill"), assistant("red", train=True)], "label": "maths", "images": [], "weight": 1},
    ],
)
def test_other_spellings_of_a_plain_row(read, row):
    first, second = read({"messages": [user("a\nhill"), assistant("red")]}, row).dataset("train")
    assert second.ids.tolist() == first.ids.tolist() and second.trained.tolist() == first.trained.tolist()


@pytest.mark.parametrize("source", ["parquet", "folder"])
def test_arrows_json_type_is_read_as_json_lines_are(read, models, tmp_path, source):
    datasets = pytest.importorskip("datasets", "5.0")
    other = {"name": "wind", "arguments": {"speed": None}}
    rows = [CALLING, calling(assistant("the hill", tool_calls=[{"type": "function", "function": other}]))]
    turn = {"role": datasets.Value("string"), "content": datasets.Json(), "tool_calls": datasets.List(datasets.Json())}
    for number, messages in enumerate([datasets.Json(), turn]):
        features = datasets.Features(messages=datasets.List(messages), tools=datasets.List(datasets.Json()))
        table = datasets.Dataset.from_list(rows, features)
        table.to_parquet(tmp_path / f"{number}.parquet")
        table.save_to_disk(tmp_path / f"saved{number}")
        path = tmp_path / f"{number}.parquet" if source == "parquet" else f"hf:{tmp_path}/saved{number}"
        corpus = corpus_of(models["chatml"], path, eval_path=str(tmp_path / f"{number}.parquet"))
        assert corpus.fingerprint() == read(*rows).fingerprint()
        assert '"speed": null' in learnt(corpus)[1][0]


@pytest.mark.parametrize("ending", ["json", "csv", "parquet"])
@pytest.mark.parametrize(
    ("field", "yes", "no"), [("label", True, False), ("kto_tag", "true", "False"), ("weight", 1, 0)]
)
def test_a_row_that_is_marked_bad_is_never_learnt(models, tmp_path, ending, field, yes, no):
    rows = [{"prompt": "a", "completion": "red", field: yes}, {"prompt": "a", "completion": "fox", field: no}]
    corpus = corpus_of(models["chatml"], save(tmp_path / f"a.{ending}", rows))
    assert learnt(corpus) == [["red<|im_end|>"]] and len(corpus.dataset("eval")) == 1
    assert corpus.describe()["not learnt"].startswith("1 conversation is marked as not to be learnt (first: ")


@pytest.mark.parametrize(
    "mark",
    [{"Train": False}, {"weight": "0"}, {"training": False}, {"loss": False}, {"step_loss_mask": 0}, {"masked": True}],
    ids=str,
)
def test_a_turn_that_is_marked_is_only_context(read, mark):
    corpus = read({"messages": [user("a"), assistant("red", **mark), user("and"), assistant("fox")]})
    ((prompt, reply),) = replies_of(corpus.dataset("train")[0])
    assert "red" in text_of(corpus, prompt) and text_of(corpus, reply) == "fox<|im_end|>"


def test_ignore_fields_is_the_way_out_for_a_field_that_means_something_else(read):
    row = {"messages": [user("a"), assistant("red", note="seen twice", weight=70)], "Label": 3, "image": "cover.png"}
    row["chat_template_kwargs"] = {"note": "a long one"}
    assert learnt(read(row, ignore_fields=["label", "image", "note", "weight"])) == [["red<|im_end|>"]]
    with pytest.raises(InputError, match=r"every row is marked as not to be learnt.*data\.ignore_fields"):
        read(GOOD | {"label": False})


@pytest.mark.parametrize("ending", ["json", "csv"])
@pytest.mark.parametrize("classes", [(1, 0), ("yes", "no")])
def test_a_label_that_may_be_a_class_drops_no_row(models, tmp_path, ending, classes):
    rows = [{"prompt": "a", "completion": "red", "label": label} for label in classes]
    path = save(tmp_path / f"a.{ending}", rows)
    with pytest.raises(InputError, match=r"may be a class.*`label: false`.*ignore_fields=\[label\]"):
        corpus_of(models["chatml"], path).dataset("train")
    assert len(corpus_of(models["chatml"], path, ignore_fields=["label"]).dataset("train")) == 2


def with_call(name, arguments, properties=None):
    row = {"messages": [user("a"), assistant("", tool_calls=[{"function": {"name": name, "arguments": arguments}}])]}
    if properties:
        row["tools"] = [{"name": name, "parameters": {"type": "object", "properties": properties}}]
    return row


@pytest.mark.parametrize("has_tools", [True, False])
def test_the_nulls_that_pad_a_tables_export_are_not_learnt(read, has_tools):
    pyarrow = pytest.importorskip("pyarrow")
    tide = {"port": {"type": "string"}, "day": {"type": "string"}} if has_tools else None
    wind = {"at": {"type": "object"}} if has_tools else None
    rows = [
        with_call("tide", {"port": "Brest", "day": "one"}, tide),
        with_call("tide", {"port": "Brest"}, tide),
        with_call("wind", {"at": {"hill": 1}}, wind),
        with_call("wind", {"at": {"port": 2}}, wind),
    ]
    padded = pyarrow.Table.from_pylist(rows).to_pylist()
    assert '"day": null' in json.dumps(padded[1]["messages"])
    assert read(*padded).fingerprint() == read(*rows).fingerprint()


@pytest.mark.parametrize(
    ("is_padded", "properties", "is_kept"),
    [
        (False, None, True),
        (False, {"day": {"type": "string"}}, True),
        (False, {"port": {"type": "string"}}, False),
        (True, {"day": {"type": ["string", "null"]}}, True),
        (True, {"day": {"enum": ["one", None]}}, True),
        (True, {"day": {"anyOf": [{"type": "string"}, {"type": "null"}]}}, True),
    ],
)
def test_a_null_argument_that_may_be_meant_is_learnt(read, is_padded, properties, is_kept):
    row = with_call("tide", {"day": None}, properties)
    if is_padded:
        row["messages"][0]["tool_calls"] = None
    assert ('"day": null' in learnt(read(row))[0][0]) == is_kept


NULLABLE = {"type": ["string", "null"]}
WHEN = {"type": "object", "properties": {"day": NULLABLE, "hour": {"type": "string"}}}


@pytest.mark.parametrize(
    ("when", "definitions"),
    [
        ({"$ref": "#/$defs/When"}, {"When": WHEN}),
        ({"$ref": "#/$defs/Cycle"}, {"Cycle": {"allOf": [{"$ref": "#/$defs/Cycle"}, WHEN]}}),
        ({"anyOf": [WHEN, {"type": "null"}]}, {}),
        ({"properties": {"hour": {"type": "string"}}, "additionalProperties": NULLABLE}, {}),
    ],
)
def test_a_padded_row_keeps_the_nulls_that_a_nested_schema_allows(read, when, definitions):
    row = with_call("tide", {"when": {"day": None, "hour": None}}, {"when": when})
    row["tools"][0]["parameters"]["$defs"] = definitions
    row["messages"][0]["tool_calls"] = None
    assert '{"when": {"day": null}}' in learnt(read(row))[0][0]


def test_a_tables_padding_is_told_by_its_functions_as_by_its_tools(read):
    row = with_call("tide", {"day": None}, {"day": NULLABLE})
    padded = with_call("tide", {"day": None, "port": None}, {"day": NULLABLE, "port": None})
    padded["functions"] = padded.pop("tools")
    assert read(padded).fingerprint() == read(row).fingerprint()


def test_each_source_of_a_mix_has_its_own_ignore_fields(models, tmp_path):
    rows = [{"prompt": "a", "completion": word, "label": word == "fox"} for word in ("red", "fox")]
    path = str(write_rows(tmp_path / "a.jsonl", rows))
    source = {"path": path, "eval_path": path}
    data = Data(mix={"judged": source, "classes": source | {"ignore_fields": ["label"]}})
    (models["chatml"] / "config.json").write_text("{}")
    corpus = chat_corpus(data, None, Pretrained(str(models["chatml"]), None))
    assert {name: len(part.samples("eval")) for name, part in corpus.corpora.items()} == {"classes": 2, "judged": 1}


def test_a_system_prompt_by_another_name_or_role(read):
    system = {"role": "system", "content": "Be brief."}
    rows = [GOOD | {"system_prompt": "Be brief."}, {"messages": [system | {"role": "developer"}, *GOOD["messages"]]}]
    corpus = read({"messages": [system, *GOOD["messages"]]}, rows[0], style="gemma")
    assert len({tuple(chat.ids) for chat in corpus.dataset("train")}) == 1
    own = corpus.data.path.replace("a.jsonl", "own.jinja")
    Path(own).write_text(TEMPLATES["chatml"].replace("in messages %}", "in messages if turn.role != 'developer' %}"))
    assert len({tuple(chat.ids) for chat in read(*rows, chat_template=own).dataset("train")}) == 1


def test_parameters_that_a_template_would_skip_are_refused(read, tmp_path):
    shown = "tools[0].function.name ~ tools[0].function.parameters.get('properties', {}) | join"
    (tmp_path / "own.jinja").write_text(TEMPLATES["chatml"].replace("tools | tojson", shown))
    flat = {"name": "tide", "parameters": {"harbour": {"type": "str"}}}
    with pytest.raises(InputError, match=r"line 2: .* the parameter `harbour` of the tool tide.*JSON Schema"):
        read(CALLING, calling(tools=[flat]), chat_template=str(tmp_path / "own.jinja"))


TWO_CALLS = assistant("", tool_calls=[{"function": FUNCTION}] * 2)
CALL_AND_TEXT = {"messages": [user("the tide at Brest"), assistant("tide Brest", tool_calls=[{"function": FUNCTION}])]}


@pytest.mark.parametrize(
    ("style", "row", "words"),
    [
        ("gemma", CALL_AND_TEXT, r"the tool calls of turn 2.*data\.chat_template=chatml"),
        ("llama3", CALL_AND_TEXT, r"of turn 2.*data\.chat_template=chatml"),
        ("llama3", {"messages": [user("a"), TWO_CALLS]}, r"the tool calls of turn 2.*data\.chat_template=chatml"),
        ("llama3", {"messages": [user("a"), TWO_CALLS | {"weight": 0}, RESULT, assistant("b")]}, "calls of turn 2"),
        ("gemma", GOOD | {"tools": [TOOL]}, r"does not write its `tools`.*data\.chat_template=chatml"),
        ("gemma", GOOD | {"documents": [{"text": "red fox"}]}, "does not write its `documents`"),
        ("gemma", {"messages": [user("a"), {"role": "system", "content": "a"}, assistant("a")]}, "content of turn 2"),
        ("chatml", {"messages": [user("a"), assistant("red", reasoning="red")]}, "the reasoning of turn 2"),
        ("chatml", {"messages": [user("a"), assistant("red", plan="Look")]}, r"field `plan`.*ignore_fields=\[plan\]"),
        ("chatml", GOOD | {"chat_template_kwargs": {"persona": "an old sailor"}}, "does not write its `persona`"),
        ("chatml", GOOD | {"chat_template_kwargs": {"messages": []}}, "sets `messages`"),
        ("chatml", {"messages": [user("<image>a"), assistant("red")], "images": ["a.png"]}, "it has `images`"),
        ("chatml", {"messages": [user("a", images=["a.png"]), assistant("red")]}, "turn 1 has `images`"),
        ("chatml", {"messages": [{"role": "system", "content": "b"}, *GOOD["messages"]], "system": "c"}, "`system`"),
        ("chatml", GOOD | {"reasoning": "Foxes are red."}, "its `reasoning` is in none of its turns"),
        ("chatml", {"messages": [*GOOD["messages"], user("and")], "chosen": "fox"}, "its `chosen` is in none"),
        ("chatml", {"prompt": "Translate.", "input": "hill", "completion": "red"}, "its `input` is in none"),
        ("chatml", GOOD | {"context": ["the hill"]}, "its `context` is in none"),
        ("chatml", {"messages": [user("a"), assistant("b", notes=[{"text": "Look"}])]}, "field `notes`"),
        ("chatml", {"messages": [user("a"), assistant("b", thinking_blocks=[{"thinking": "hm"}])]}, "the reasoning"),
        ("chatml", calling(assistant("", tool_calls=[{"name": "tide", "with": {"a": 1}}])), "`with` and no `arg"),
        ("chatml", GOOD | {"chat_template_kwargs": {"persona": "老水手"}}, r"ignore_fields=\[persona\]"),
        ("chatml", GOOD | {"label": "negative"}, "the label 'negative'"),
        ("chatml", GOOD | {"label": -1}, r"the label -1.*ignore_fields=\[label\]"),
        ("chatml", {"messages": [user("a"), assistant("red", mask=True)]}, "`mask`, which gacc cannot obey"),
        ("chatml", {"messages": [user("a"), assistant([{"type": "text", "text": "b", "train": False}])]}, "a part of"),
        ("chatml", calling(assistant("", tool_calls=[FUNCTION | {"arguments": '{"port": '}])), "not a JSON object"),
        ("chatml", calling(tools=["tide"]), "a tool is 'tide', not a function with a name"),
    ],
)
def test_a_row_that_would_lose_something_is_refused_with_the_way_out(read, style, row, words):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{words}"):
        read(GOOD, row, style=style)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_template_that_cuts_a_long_text_is_refused(read, tmp_path, role):
    cutting = f"(turn.content[:20] if turn.role == '{role}' else turn.content)"
    (tmp_path / "own.jinja").write_text(TEMPLATES["chatml"].replace("(turn.content or '')", cutting))
    long = "the red fox runs over a blue bird"
    with pytest.raises(InputError, match=rf"line 2: .* does not write all the content of turn \d \({role}\)"):
        read(GOOD, {"messages": [user(long), assistant(long)]}, chat_template=str(tmp_path / "own.jinja"))


def test_template_args_and_a_rows_own_reach_the_template(read, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ persona }}/{{ mood }}/" + TEMPLATES["chatml"])
    keys = {"chat_template": str(tmp_path / "own.jinja"), "template_args": {"persona": "pilot", "mood": "calm"}}
    corpus = read(GOOD, GOOD | {"chat_template_kwargs": {"mood": "a bit grim", "unused": True}}, **keys)
    texts = [text_of(corpus, chat.ids.tolist()) for chat in corpus.dataset("train")]
    assert texts[0].startswith("pilot/calm/") and texts[1].startswith("pilot/a bit grim/")
    assert text_of(corpus, corpus.prompt("a")).startswith("pilot/calm/")
    with pytest.raises(
        InputError, match=r"data\.template_args\.mod is set, and .* never reads it\. Valid: mood, persona"
    ):
        read(GOOD, **keys | {"template_args": {"mod": "calm"}})
