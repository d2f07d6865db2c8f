"""Chat templates in five styles, each with its family's traps, and small tokenizers for them."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

# It adds a system turn, and writes calls and their results as turns.
CHATML = """\
{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nYou are kind.<|im_end|>\\n' }}{% endif %}
{% if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{% for turn in messages %}
{{ '<|im_start|>' + turn.role + '\\n' + (turn.content or '') }}
{%- for call in turn.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
{{ '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# It writes the first token itself, trims, writes the date, and ends a call with another token.
LLAMA3 = """\
{{ bos_token }}<|start_header_id|>system<|end_header_id|>{{ '\\n\\nYear ' + strftime_now('%Y') }}<|eot_id|>
{%- for turn in messages %}
{{ '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' }}
{%- if 'tool_calls' in turn %}{{ turn.tool_calls[0].function | tojson }}<|eom_id|>
{%- else %}{{ turn.content | trim }}<|eot_id|>{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

# A reply has no header, the system text moves to the last question, and the roles must alternate.
MISTRAL = """\
{% set system = messages[0].content if messages[0].role == 'system' else '' %}
{% set turns = messages[1:] if system else messages %}
{% set spoken = turns | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls') | list %}
{% if spoken[::2] | rejectattr('role', 'eq', 'user') | list %}{{ raise_exception('Roles must alternate') }}{% endif %}
{% set last = turns | selectattr('role', 'eq', 'user') | list | last %}
{{ bos_token }}
{%- for turn in turns %}
{% if turn.role == 'user' %}[INST] {{ system + '\\n\\n' if system and turn is sameas last }}{{ turn.content }}[/INST]
{%- elif turn.role == 'tool' %}[RESULT]{{ turn.content }}[/RESULT]
{%- elif turn.tool_calls %}[CALLS]{{ turn.tool_calls | tojson }}{{ eos_token }}
{%- else %} {{ turn.content | trim }}{{ eos_token }}{% endif %}
{% endfor %}"""

# The assistant is `model`, the system text joins the first question, and it reads parts and marks generation.
GEMMA = """\
{% macro text(content) %}
{% if content is string %}{{ content | trim }}{% else %}{{ content | map(attribute='text') | join(' ') }}{% endif %}
{% endmacro %}
{% set system = text(messages[0].content) + '\\n\\n' if messages[0].role == 'system' else '' %}
{{ bos_token }}
{%- for turn in messages if turn.role != 'system' %}
{% if turn.role == 'assistant' %}
<start_of_turn>model
{% generation %}{{ text(turn.content) }}<end_of_turn>
{% endgeneration %}
{% else %}
<start_of_turn>user
{{ system if loop.first }}{{ text(turn.content) }}<end_of_turn>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

# Thinking is cut from the replies before the last question, and the later ones always have a block for it.
QWEN3 = """\
{% set asked = namespace(last=0) %}
{% for turn in messages %}{% if turn.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{% for turn in messages %}
{% set thought, closed, said = turn.content.rpartition('</think>') %}
{{ '<|im_start|>' + turn.role + '\\n' }}
{%- if turn.role != 'assistant' %}{{ turn.content }}
{%- else %}
{% set thought = turn.reasoning_content or thought.replace('<think>', '').strip() %}
{{ '<think>\\n' + thought + '\\n</think>\\n\\n' if loop.index0 > asked.last }}{{ said.lstrip('\\n') }}
{%- for call in turn.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
{% endif %}
{{ '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# It cuts the reasoning from every reply. A variable makes the prompt open a block for it, or close one.
CUTS_REASONING = """\
{% for turn in messages %}
{% if turn.role == 'user' %}<|user|>{{ turn.content }}
{%- else %}<|assistant|>{{ turn.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>
{%- if enable_thinking is defined and enable_thinking is not none %}
{{ '<think>\\n' if enable_thinking else '<think></think>' }}
{%- endif %}
{% endif %}"""

# No token ends a reply. It ends where the next role's token begins.
ENDS_AT_NEXT_ROLE = """\
{% for turn in messages %}
{{ '<|observation|>' if turn.role == 'tool' else '<|' + turn.role + '|>' }}{{ turn.content }}
{%- for call in turn.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""

# The reply that ends the conversation has another end token than earlier ones.
OTHER_LAST_END = CHATML.replace(
    "'<|im_end|>' }}", "'<|final|>' if loop.last and turn.role == 'assistant' else '<|im_end|>' }}"
)

# A tool's result stands inside the reply that called it, between the call and the reply's text.
RESULT_IN_TURN = """\
{% for turn in messages %}
{% if turn.role != 'tool' %}
{% set answered = not loop.last and loop.nextitem.role == 'tool' %}
{{ '<|im_start|>' + turn.role + '\\n' }}
{%- for call in turn.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
{{ '<result>' + loop.nextitem.content + '</result>' if answered }}{{ turn.content }}
{{- '<result>' if turn.tool_calls and not answered else '<|im_end|>' }}
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

PLAIN_TEXT = """\
{% for turn in messages %}
{{ turn.role }}: {{ turn.content }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""

TEMPLATES = {"chatml": CHATML, "llama3": LLAMA3, "mistral": MISTRAL, "gemma": GEMMA, "qwen3": QWEN3}
ENDS = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>", "mistral": "</s>", "gemma": "<end_of_turn>"}
ENDS["qwen3"] = ENDS["chatml"]
SPECIAL = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> [INST] [/INST]"
SPECIAL += " [CALLS] <start_of_turn> <end_of_turn>"
WORDS = ["red", "fox", "runs", "over", "the", "hill", "and", "a", "blue", "bird", "sings", "user", "assistant", "model"]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def conversations(count, seed=0):
    """Rows of one to three exchanges, of very different lengths."""
    draw = random.Random(seed)

    def text(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    rows = [[(user(text(9)), assistant(text(6))) for _ in range(draw.choice([1, 1, 2, 3]))] for _ in range(count)]
    return [{"messages": [turn for pair in row for turn in pair]} for row in rows]


def write_tokenizer(folder, template, added=(), whole_breaks=False):
    """Byte-level, with a token for two line breaks. It adds a first token of its own, and pads with its end token.

    It splits a run of line breaks before a word as GPT-2's does or, with `whole_breaks`, keeps it as Llama 3's does.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    if whole_breaks:
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*\n+|\s+"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL.split(), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*WORDS, " " + " ".join(WORDS), "\n\n", "\n\n\n"], trainer)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>", "</call>", *added)])
    first = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), first])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"pad_token": "</s>"} | ({"chat_template": template} if template else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.get_vocab_size()
