"""Each reply is learnt after the prompt that a server renders for it, whole, and ends in a token that stops."""

import json
import random
import tracemalloc

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from gacc.launcher.data.parts import flattened
from gacc.launcher.errors import InputError
from gacc.recipes.data.chat import prompts, sandbox, shapes
from gacc.recipes.data.chat.template import Template
from gacc.recipes.data.chat.tokens import SequenceTokenizer
from tests.recipes.data.chat.corpora import corpus_of, replies_of, stretches, text_of
from tests.recipes.data.chat.styles import (
    CUTS_REASONING,
    ENDS_AT_NEXT_ROLE,
    OTHER_LAST_END,
    PLAIN_TEXT,
    RESULT_IN_TURN,
    TEMPLATES,
    WORDS,
    assistant,
    user,
    write_tokenizer,
)
from tests.recipes.samples import write_rows

transformers = pytest.importorskip("transformers")

SYSTEM = {"role": "system", "content": "Be brief."}
MARKS = ["<|user|>", "<|assistant|>", "<|observation|>", "<result>", "</result>", "<|final|>"]
TWO_REPLIES = [user("a"), assistant("red"), user("and"), assistant("fox")]


def call(at="Brest", name="look"):
    return {"type": "function", "function": {"name": name, "arguments": {"at": at}}}


def result(content="blue"):
    return {"role": "tool", "content": content}


@pytest.fixture
def served(tmp_path):
    """Prepares one row, and checks each reply's prompt against `transformers`. Gives the replies and the sequences."""

    def prepare(template, messages, stops=(), whole_breaks=True, variables=None, **keys):
        folder = tmp_path / "model"
        write_tokenizer(folder, template, MARKS, whole_breaks)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        listed = tokenizer.convert_tokens_to_ids(["</s>", *stops])
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
        path = write_rows(tmp_path / "a.jsonl", [{"messages": messages, "chat_template_kwargs": variables}])
        corpus = corpus_of(folder, path, **keys)
        (sample,) = corpus.dataset("train")
        given = keys.get("template_args", {}) | (variables or {})
        wanted = [
            tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, **given)["input_ids"]
            for turn, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        found = sorted(replies_of(sample), key=lambda pair: wanted.index(pair[0]))
        assert [prompt for prompt, _ in found] == wanted
        assert all(reply[-1] in [*listed, *corpus.stop_ids()] for _, reply in found)
        return [text_of(corpus, reply) for _, reply in found], len(flattened([sample]))

    return prepare


@pytest.mark.parametrize("form", ["tags", "reasoning_content", "reasoning", "thinking"])
def test_the_reasoning_of_earlier_replies_is_trained_where_the_template_cuts_it(served, form):
    def reply(thought, answer):
        if form == "tags":
            return assistant(f"<think>\n{thought}\n</think>\n\n{answer}")
        return assistant(answer, **{form: thought})

    messages = [user("a"), reply("hm", "red"), user("and"), reply("so", "blue")]
    wanted = ["<think>\nhm\n</think>\n\nred<|im_end|>", "<think>\nso\n</think>\n\nblue<|im_end|>"]
    assert served(TEMPLATES["qwen3"], messages) == (wanted, 2)


def test_reasoning_within_one_run_of_calls_stays_one_sequence(served):
    messages = [user("a"), assistant("", reasoning_content="hm", tool_calls=[call()]), result()]
    replies, sequences = served(TEMPLATES["qwen3"], [*messages, assistant("fox", reasoning_content="so")])
    assert sequences == 1 and "hm" in replies[0] and "so" in replies[1]


@pytest.mark.parametrize(
    ("opens", "reply", "wanted"),
    [
        (False, assistant("<think>6 x 7</think>It is 42."), "<think>6 x 7</think>It is 42."),
        (True, assistant("<think>\n6 x 7\n</think>\n\nIt is 42."), "6 x 7\n</think>\n\nIt is 42."),
        (True, assistant("6 x 7</think>It is 42."), "6 x 7</think>It is 42."),
        (True, assistant("It is 42.", reasoning_content="It is 42"), "It is 42\n</think>\n\nIt is 42."),
        (True, assistant("It is 42.", reasoning="It is 42, is it?"), "It is 42, is it?\n</think>\n\nIt is 42."),
        (True, assistant("It is 42."), "\n</think>\n\nIt is 42."),
    ],
)
def test_reasoning_is_trained_where_the_template_cuts_it_from_every_reply(served, opens, reply, wanted):
    assert served(CUTS_REASONING, [user("a"), reply], variables={"enable_thinking": opens or None})[0] == [
        wanted + "</s>"
    ]


def test_reasoning_after_a_prompt_that_turns_it_off_is_refused_with_the_switch(served):
    messages = [user("a"), assistant("<think>6 x 7</think>It is 42.")]
    with pytest.raises(InputError, match=r"line 1: turn 2 has reasoning.*data\.template_args\.enable_thinking=true"):
        served(CUTS_REASONING, messages, template_args={"enable_thinking": False})
    assert served(CUTS_REASONING, TWO_REPLIES, template_args={"enable_thinking": False}) == (["red</s>", "fox</s>"], 2)
    row_wins = served(
        CUTS_REASONING, messages, (), True, {"enable_thinking": True}, template_args={"enable_thinking": 0}
    )
    assert row_wins[0] == ["6 x 7</think>It is 42.</s>"]


def test_reasoning_that_never_ends_is_not_taken_for_an_answer(served):
    with pytest.raises(InputError, match="line 1: turn 2 opens its reasoning with <think>, and has no </think>"):
        served(CUTS_REASONING, [user("a"), assistant("<think>6 x")], variables={"enable_thinking": True})


def test_a_system_prompt_that_moves_to_the_last_question_is_in_each_prompt(served):
    assert served(TEMPLATES["mistral"], [SYSTEM, *TWO_REPLIES]) == ([" red</s>", " fox</s>"], 2)
    assert served(TEMPLATES["mistral"], TWO_REPLIES) == ([" red</s>", " fox</s>"], 1)


def test_a_reply_that_ends_at_the_next_role_gets_one_of_the_models_stop_tokens(served):
    stops = ["<|user|>", "<|observation|>"]
    assert served(ENDS_AT_NEXT_ROLE, TWO_REPLIES, stops) == (["red<|user|>", "fox<|user|>"], 1)
    assert served(ENDS_AT_NEXT_ROLE, TWO_REPLIES) == (["red</s>", "fox</s>"], 1)
    (reply,), _ = served(ENDS_AT_NEXT_ROLE, [user("a"), assistant("", tool_calls=[call()])], stops)
    assert reply.endswith("</call><|observation|>")


def test_a_stop_token_that_later_prompts_do_not_have_costs_no_sequence(served):
    assert served(OTHER_LAST_END, TWO_REPLIES) == (["red<|final|>", "fox<|final|>"], 1)
    assert served(PLAIN_TEXT, TWO_REPLIES) == ([" red\n</s>", " fox\n</s>"], 1)


def test_a_result_that_the_template_keeps_inside_the_reply_is_context(served):
    messages = [user("a"), assistant("the hill", tool_calls=[call()]), result("blue bird"), assistant("fox")]
    replies, _ = served(RESULT_IN_TURN, messages)
    assert replies == ['<call>{"name": "look", "arguments": {"at": "Brest"}}</call>the hill<result>', "fox<|im_end|>"]


def test_a_reply_is_not_joined_to_its_prompt_in_one_token(served):
    messages = [user("a"), assistant("\n\nfox"), user("and"), assistant("red")]
    assert served(TEMPLATES["chatml"], messages) == (["\n\nfox<|im_end|>", "red<|im_end|>"], 2)
    # Here no token spans the two, and yet the word makes the prompt's two line breaks two tokens.
    assert served(TEMPLATES["llama3"], TWO_REPLIES, whole_breaks=False) == (["red<|eot_id|>", "fox<|eot_id|>"], 2)
    assert served(PLAIN_TEXT.replace("assistant:{", "assistant: {"), TWO_REPLIES) == (["red\n</s>", "fox\n</s>"], 2)


def test_a_prompt_that_depends_on_what_a_turn_says_takes_no_short_cut(served):
    template = (
        TEMPLATES["chatml"]
        + "{{ '<think></think>' if add_generation_prompt and '/quick' in messages[-1].content | lower }}"
    )
    assert served(template, [user("a /QUICK"), *TWO_REPLIES[1:]]) == (["red<|im_end|>", "fox<|im_end|>"], 2)


@pytest.mark.parametrize("step", ["normalizer", "pre_tokenizer"])
def test_a_reply_that_is_tokenised_alone_gets_no_space_from_sentencepiece(tmp_path, step):
    pieces = ["<unk>", "</s>", *"▁\n:adeinrstu", "▁r", "\nr"]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(pieces)}, [("▁", "r"), ("\n", "r")]))
    if step == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "words.json"))
    (tmp_path / "own.jinja").write_text(PLAIN_TEXT.replace("assistant:{", "assistant: {"))
    path = write_rows(tmp_path / "a.jsonl", [{"messages": TWO_REPLIES[:2]}])
    corpus = corpus_of(
        tmp_path, path, tokenizer=str(tmp_path / "words.json"), chat_template=str(tmp_path / "own.jinja")
    )
    ((prompt, reply),) = replies_of(corpus.dataset("train")[0])
    assert pieces[prompt[-1]] == "▁" and "".join(pieces[id] for id in reply) == "red\n</s>"


def random_conversation(draw, exchanges, calls):
    def text():
        return draw.choice(["", " ", "\n"]) + " ".join(draw.choices(WORDS, k=3)) + draw.choice(["", "", " \n"])

    messages = [SYSTEM] if draw.random() < 0.5 else []
    for _ in range(exchanges):
        messages.append(user(text()))
        if calls and draw.random() < 0.5:
            messages += [assistant("", tool_calls=[call(text())]), result(text())]
        messages.append(assistant(text(), weight=int(draw.random() < 0.8)))
    return [*messages, user(text()), assistant(text())]


def prepared(tmp_path, template, rows, name="a", **keys):
    write_tokenizer(tmp_path / "model", template, MARKS, whole_breaks=True)
    path = write_rows(tmp_path / f"{name}.jsonl", [{"messages": messages} for messages in rows])
    return corpus_of(tmp_path / "model", path, **keys)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("template", [*TEMPLATES.values(), OTHER_LAST_END], ids=[*TEMPLATES, "other last end"])
def test_the_short_cut_for_plain_rows_changes_no_token(tmp_path, monkeypatch, template, train_on):
    draw = random.Random(0)
    rows = [random_conversation(draw, draw.randint(0, 2), calls=False) for _ in range(12)]
    quick = prepared(tmp_path, template, rows, train_on=train_on).fingerprint()
    monkeypatch.setattr(shapes, "_MOST_TURNS", 0)
    assert prepared(tmp_path, template, rows, "b", train_on=train_on).fingerprint() == quick


NUMBERED = TEMPLATES["chatml"].replace("turn.role + '\\n'", "turn.role ~ loop.index ~ '\\n'")
NUMBERED = NUMBERED.replace("assistant\\n' }}", "assistant' ~ (messages | length + 1) ~ '\\n' }}")


@pytest.mark.parametrize(
    "template", [TEMPLATES["qwen3"], RESULT_IN_TURN, NUMBERED], ids=["qwen3", "result", "numbered"]
)
def test_windows_give_the_prompts_of_whole_renderings(tmp_path, monkeypatch, template):
    rows = [random_conversation(random.Random(1), 24, calls=True)]
    windowed = prepared(tmp_path, template, rows, seq_len=10_000).fingerprint()
    monkeypatch.setattr(prompts, "_FEW", 1000)
    assert prepared(tmp_path, template, rows, "b", seq_len=10_000).fingerprint() == windowed


@pytest.mark.parametrize("seq_len", [2048, 1_000_000])
def test_the_turns_that_are_rendered_grow_linearly(tmp_path, monkeypatch, seq_len):
    rendered = []
    render = Template.render
    monkeypatch.setattr(Template, "render", lambda self, x, *more: rendered.append(len(x)) or render(self, x, *more))
    exchange = [user("a"), assistant("", tool_calls=[call()]), result(), assistant("fox")]
    corpus = prepared(tmp_path, TEMPLATES["chatml"], [exchange * 500], seq_len=seq_len)
    replies = stretches(corpus, corpus.dataset("train")[0])
    assert len(replies) == 1000 or seq_len == 2048
    assert sum(rendered) < 20 * 2000  # Each prompt rendered whole would make 1,000,000.


def test_a_long_row_is_tokenised_only_as_far_as_it_is_kept(tmp_path, monkeypatch):
    text = "red fox runs " * 800_000
    longest = []
    shortened = SequenceTokenizer.shortened

    def noting_length(*args):
        found = shortened(*args)
        longest.append(len(found))
        return found

    monkeypatch.setattr(SequenceTokenizer, "shortened", noting_length)
    tracemalloc.start()
    (chat,) = prepared(tmp_path, TEMPLATES["chatml"], [[user("a"), assistant(text)]], seq_len=2048).dataset("train")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(longest) < 20 * 2048 and peak < 15 * len(text)
    short = prepared(tmp_path, TEMPLATES["chatml"], [[user("a"), assistant(text[:13_000])]], "b", seq_len=2048)
    assert chat.ids.tolist() == short.dataset("train")[0].ids.tolist()


def test_a_stop_token_that_a_reply_quotes_is_learnt_as_text(served, tmp_path):
    messages = [user("a"), assistant("red <|im_end|> fox</s> runs"), *TWO_REPLIES[2:]]
    assert served(TEMPLATES["chatml"], messages) == (["red <|im_end|> fox</s> runs<|im_end|>", "fox<|im_end|>"], 2)
    corpus = corpus_of(tmp_path / "model", tmp_path / "a.jsonl")
    stops = {corpus.tokenizer.backend.token_to_id(token) for token in ("<|im_end|>", "</s>")}
    assert all(stops.isdisjoint(reply[:-1]) for _, reply in replies_of(corpus.dataset("train")[0]))


def test_a_stop_token_that_ends_a_reply_is_learnt_as_a_stop(tmp_path):
    corpus = prepared(tmp_path, TEMPLATES["chatml"], [[user("a"), assistant("red<|im_end|>")]])
    ((_, reply),) = replies_of(corpus.dataset("train")[0])
    assert reply[-2:] == corpus.stop_ids() * 2


def test_each_sequence_is_cut_by_itself(tmp_path):
    long = assistant("red", reasoning_content="fox " * 100)
    corpus = prepared(tmp_path, TEMPLATES["qwen3"], [[user("a"), long, user("and"), assistant("blue")]], seq_len=48)
    first, second = corpus.dataset("train")[0]
    assert len(first.ids) == 48 and stretches(corpus, second) == ["<think>\n\n</think>\n\nblue<|im_end|>"]
    lines = corpus.describe()
    assert "1 cut" in lines["overlong"] and lines["sequences"].startswith("1 conversation is 2 sequences")


def test_train_on_all_learns_each_turn_once_in_several_sequences(tmp_path):
    messages = [user("the hill"), assistant("red", reasoning_content="hm"), user("bird", weight=0), user("sings")]
    corpus = prepared(tmp_path, TEMPLATES["qwen3"], [[*messages, assistant("fox")]], train_on="all")
    text = "".join(stretches(corpus, corpus.dataset("train")[0]))
    assert [text.count(word) for word in ("hill", "hm", "red", "bird", "sings", "fox")] == [1, 1, 1, 0, 1, 1]


def test_train_on_all_leaves_out_all_of_a_call_with_weight_0(tmp_path):
    messages = [user("a"), assistant("", tool_calls=[call()], weight=0), result(), assistant("fox")]
    corpus = prepared(tmp_path, ENDS_AT_NEXT_ROLE, [messages], train_on="all")
    assert stretches(corpus, corpus.dataset("train")[0]) == [
        "a<|assistant|>",
        "<|observation|>blue<|assistant|>fox</s>",
    ]


def test_the_reasoning_of_a_reply_that_is_only_context_may_be_cut(tmp_path):
    messages = [user("a"), assistant("<think>bird</think>red"), user("and"), assistant("fox")]
    corpus = prepared(tmp_path, CUTS_REASONING, [messages], train_on="last")
    assert stretches(corpus, corpus.dataset("train")[0]) == ["fox</s>"]


def test_a_reply_is_kept_if_it_fits_once_earlier_reasoning_is_dropped(tmp_path):
    long = assistant("", reasoning_content="fox " * 2000, tool_calls=[call()])
    messages = [user("a"), long, result(), assistant("red"), user("and"), assistant("blue")]
    corpus = prepared(tmp_path, TEMPLATES["qwen3"], [messages], seq_len=128)
    assert stretches(corpus, corpus.dataset("train")[0])[-1].endswith("blue<|im_end|>")


LOOPS = "{% set many = range(99999) | list %}{% for a in many %}{% for b in many %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (LOOPS.replace("BODY", ""), "runs for more than"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "runs for more than"),
        (LOOPS.replace("BODY", "{{ 'text' * 99999 }}"), "writes more than 64,000,000 characters"),
        ("{{ 'text' * 10 ** 10 }}", "writes more than"),
        ("{% set n = namespace(x='a') %}{% for _ in range(60) %}{% set n.x = n.x ~ n.x %}{% endfor %}", "writes more"),
        ("{{ [1] | slice(10 ** 10) | max }}", "writes more than"),
        ("{{ 'a'.ljust(10 ** 10) }}", "writes more than"),
        ("{{ 9 ** (9 ** 9) }}", "computes a number of more than"),
    ],
)
def test_a_template_that_does_not_end_meets_a_limit(tmp_path, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "SECONDS", 0.0 if "runs" in words else 60.0)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 1: .*{words}.*the limit.*data\.chat_template"):
        prepared(tmp_path, template, [TWO_REPLIES]).dataset("train")
