"""Runs every chat template that the installed TRL ships over a set of conversations.

    python -m tests.templates [--show] [PATTERN ...]

A row passes if each of its replies follows exactly the ids that `transformers` gives its prompt, says all that the turn
says, and ends in a token that an export would stop at. Otherwise gacc must refuse the row, with a way out. TRL ships no
tokenizers, so each template gets a small one that has its marks as added tokens.
"""

import argparse
import fnmatch
import importlib.util
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from gacc.launcher.data.parts import flattened
from gacc.launcher.errors import InputError
from tests.recipes.data.chat.corpora import corpus_of, replies_of
from tests.recipes.data.chat.styles import assistant, user, write_tokenizer
from tests.recipes.samples import write_rows

MARK = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[\w/]+\|?>|\[/?[A-Z_]{3,}\]")
STOP = re.compile(
    r"im_end|eot|end_of_turn|END_OF_TURN|end.of.sentence|<turn\||return\||\|call\||eom_id|\|end\|>$|end_of_utterance"
    r"|end_sampling|\|observation\||\|tool_response>|</assistant>"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Looks up the {name}.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "A harbour."}},
                "required": ["port"],
            },
        },
    }
    for name in ("tide", "wind")
]


def call(name, port, number):
    function = {"name": name, "arguments": json.dumps({"port": port})}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(content, name, number):
    return {"role": "tool", "name": name, "tool_call_id": f"call0000{number}", "content": content}


SYSTEM = {"role": "system", "content": "Answer as a pilot."}
ASKED = user("When can we sail?")
TWO_CALLS = [call("tide", "Brest", 1), call("wind", "Cork", 2)]
TIDE = result("High water at nine.", "tide", 1)
LATER = [user("And tomorrow?"), assistant("An hour later.")]
CONVERSATIONS = {
    "one reply": [ASKED, assistant("At noon.")],
    "several turns": [ASKED, assistant("At noon."), *LATER, user("Why?"), assistant("The moon.")],
    "system prompt": [SYSTEM, ASKED, assistant("At noon."), *LATER],
    "reasoning field": [
        ASKED,
        assistant("At noon.", reasoning_content="Ebb ends early."),
        LATER[0],
        assistant("An hour later.", reasoning_content="Floods drift daily."),
    ],
    "reasoning in tags": [
        ASKED,
        assistant("<think>\nEbb ends early.\n</think>\n\nAt noon."),
        LATER[0],
        assistant("<think>\nFloods drift daily.\n</think>\n\nAn hour later."),
    ],
    "one call": [ASKED, assistant(None, tool_calls=TWO_CALLS[:1]), TIDE, assistant("At noon."), *LATER],
    "two calls": [
        ASKED,
        assistant(None, tool_calls=TWO_CALLS),
        TIDE,
        result("A fresh westerly.", "wind", 2),
        assistant("At noon."),
    ],
    "text beside a call": [ASKED, assistant("Let me look.", tool_calls=TWO_CALLS[:1]), TIDE, assistant("At noon.")],
}


def shipped():
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def write_model(folder, source):
    """A tokenizer with the template's marks, and the stop tokens that a model with those marks usually lists."""
    marks = sorted(set(MARK.findall(source)) | {f"<|{role}|>" for role in ("system", "user", "assistant")})
    write_tokenizer(folder, source, marks, whole_breaks=True)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    stops = [mark for mark in marks if STOP.search(mark)]
    if "<|return|>" in stops:  # There it ends a message, and a reply may have several.
        stops.remove("<|end|>")
    stops += ["<|user|>"] if "<|observation|>" in stops else []
    ids = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *stops])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return tokenizer, ids


def as_served(messages, text_arguments=False, null_content=False, parts=False):
    """The messages as a server passes them on, or in one of the other forms that a template may need."""
    for message in messages:
        content = message["content"] or (None if null_content else "")
        if parts and message["role"] != "tool":
            content = [{"type": "text", "text": content}] if content else []
        message = message | {"content": content}
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message and not text_arguments:
            functions = [each["function"] for each in message["tool_calls"]]
            functions = [each | {"arguments": json.loads(each["arguments"])} for each in functions]
            message["tool_calls"] = [a | {"function": b} for a, b in zip(message["tool_calls"], functions, strict=True)]
        yield message


def served_prompt(tokenizer, messages, tools, variables):
    """The ids of a prompt, in the first form of the messages for which the template writes all that they say."""
    forms = [{}, {"null_content": True}, {"text_arguments": True}, {"text_arguments": True, "null_content": True}]
    for form in [*forms, {"parts": True}]:
        try:
            text = tokenizer.apply_chat_template(
                list(as_served(messages, **form)), tools=tools, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception:
            continue
        if all(each in text for message in messages for each in sayings(message, reasoning=False)):
            return tokenizer(text, add_special_tokens=False).input_ids
    return None


def sayings(message, reasoning):
    thought, _, answer = (message["content"] or "").rpartition("</think>")
    thoughts = [thought.removeprefix("<think>"), message.get("reasoning_content", "")] if reasoning else []
    ports = [json.loads(each["function"]["arguments"])["port"] for each in message.get("tool_calls", ())]
    return [text.strip() for text in (*thoughts, answer, *ports) if text.strip()]


def fault_in(sample, messages, tools, variables, tokenizer, stops):
    """What is wrong with a conversation's sequences, if anything."""
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    found = replies_of(sample)
    if len(found) != len(turns):
        return f"{len(found)} replies are trained, of {len(turns)}"
    for turn, (prompt, reply) in zip(turns, found, strict=True):
        text = tokenizer.decode(reply)
        if prompt != served_prompt(tokenizer, messages[:turn], tools, variables):
            return f"turn {turn + 1} follows another prompt: {tokenizer.decode(prompt)[-300:]!r}"
        if reply[-1] not in stops or set(reply[:-1]) & set(stops):
            return f"turn {turn + 1} does not stop at its end: {text!r}"
        if any(text.count(each) != 1 for each in sayings(messages[turn], reasoning=True)) or '\\"' in text:
            return f"turn {turn + 1} is not what it says: {text!r}"
        if any(each in text for other in messages if other["role"] != "assistant" for each in sayings(other, False)):
            return f"turn {turn + 1} holds another turn: {text!r}"
    return None


def outcomes(source, folder, show=False):
    """For each conversation: `one sequence`, `several sequences`, `refused` or `WRONG`, with the reason."""
    tokenizer, model_stops = write_model(folder / "model", source)
    encoders = []

    def prepared(row, variables):
        path = write_rows(folder / "row.jsonl", [row | {"chat_template_kwargs": variables}])
        corpus = corpus_of(folder / "model", path, seq_len=8192, cache_dir=str(folder / "cache"))
        if not encoders:
            encoders.append(corpus.preprocessor.encoder)
        corpus.preprocessor.encoder = encoders[0]  # Compiling a template takes longer than all else.
        return corpus.dataset("train")[0], [*model_stops, *corpus.stop_ids()]

    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if any("tool_calls" in message for message in messages) else None
        row = {"messages": messages, "tools": tools}
        variables = {}
        try:
            try:
                sample, stops = prepared(row, variables)
            except InputError as error:  # Where the way out is a variable, it has to work.
                if not (switch := re.search(r"data\.template_args\.(\w+)=true", str(error))):
                    raise
                variables = {switch[1]: True}
                sample, stops = prepared(row, variables)
        except InputError as error:
            has_way_out = "line 1" in str(error) and "data.chat_template" in str(error)
            yield name, "refused" if has_way_out else "WRONG", str(error).partition("/model ")[2] or str(error)
            continue
        if fault := fault_in(sample, messages, tools, variables, tokenizer, stops):
            yield name, "WRONG", fault
            continue
        shown = [(tokenizer.decode(prompt[-3:]), tokenizer.decode(reply)) for prompt, reply in replies_of(sample)]
        yield name, "one sequence" if len(flattened([sample])) == 1 else "several sequences", shown if show else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of templates, shell-style")
    parser.add_argument("--show", action="store_true", help="print every refusal and every trained reply")
    args = parser.parse_args()
    templates = {name: text for name, text in shipped().items() if any(fnmatch.fnmatch(name, p) for p in args.patterns)}
    counts = {name: Counter() for name in CONVERSATIONS}
    for template, source in templates.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, outcome, detail in outcomes(source, Path(folder), args.show):
                counts[name][outcome] += 1
                if args.show or outcome == "WRONG":
                    print(f"{template}, {name}: {outcome}: {detail}")
    columns = ["one sequence", "several sequences", "refused", "WRONG"]
    counts["all"] = sum(counts.values(), Counter())
    print(f"{len(templates)} templates\n{'':20}" + "".join(f"{column:>19}" for column in columns))
    for name, counted in counts.items():
        print(f"{name:20}" + "".join(f"{counted[column]:19}" for column in columns))
    return 1 if counts["all"]["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
