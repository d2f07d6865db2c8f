"""The config sections `model` and `data`, which the shipped tasks read. Nothing here imports torch.

The launcher knows them only through `SETTINGS`, which `conf/__init__.py` names.
"""

import glob
import os
from collections.abc import Iterator, Set
from typing import Annotated, Any, Literal

from pydantic import Field

from gacc.launcher.config.nodes import Count, Fraction, Loading, Node, PathText, TaskSettings, check_weights, key
from gacc.launcher.errors import InputError
from gacc.launcher.io.text import divisors

MAX_LAYERS = 10_000
MAX_WIDTH = 262_144
MAX_PARAMETERS = 10**13
MAX_SOURCES = 256
SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn")
"""The keys of `model` that the files of `model.pretrained` decide."""

Layers = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Tokens = Annotated[int, Field(ge=1, le=10_000_000)]
Holdout = Annotated[int, Field(ge=0)] | Fraction
JsonValue = bool | int | float | str | list[Any] | dict[str, Any] | None


class Model(Node):
    """Shapes for the shipped tasks."""

    pretrained: PathText | None = key(
        None, "The model, or `peft` adapter, to start from: a hub name or a folder. It gives the tokenizer too"
    )
    adapter: PathText | None = key(
        None, "A `peft` LoRA adapter to go on from, over `pretrained`; an adapter in `pretrained` sets both"
    )
    revision: Annotated[str, Field(min_length=1)] | None = key(
        None, "The branch, tag or commit of `pretrained` on the hub; null: its main branch"
    )
    config: dict[str, JsonValue] = key(
        {}, "Keys that override the model's `config.json`, as in `model.config.max_position_embeddings=32768`"
    )
    init: Literal["pretrained", "random"] = key(
        "pretrained", "`random` keeps the architecture and tokenizer of `pretrained`, with random weights"
    )
    layers: Layers | None = key(None, "Number of blocks; null: as in `pretrained`, else 2")
    hidden: Width | None = key(None, "Hidden size; null: as in `pretrained`, else 128")
    heads: Width | None = key(None, "Attention heads, which must divide `hidden`; null: as in `pretrained`, else 2")
    kv_heads: Width | None = key(
        None, "A Llama's key-value heads, which must divide `heads`; null: as in `pretrained`, else `heads`"
    )
    ffn: Width | None = key(
        None, "Feed-forward size; null: as in `pretrained`, else 4 x `hidden`, or 8/3 of it in a Llama"
    )
    dropout: Fraction | None = key(
        None, "Every dropout probability; null: as in `pretrained`, else 0.1, or 0 in a Llama"
    )


Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
TokenDtype = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]


class Source(Node):
    """One source of `data.mix`. A key that is null, other than `eval_path`, is as in `data`."""

    path: PathText = key(..., "The source's training data, as for `data.path`")
    weight: Annotated[float, Field(ge=0, le=1e30)] | Literal["size"] = key(
        1.0, "The source's relative share of the samples; `size`: its number of training samples"
    )
    eval_path: PathText | None = key(None, "The source's evaluation data; null holds out some of `path`")
    holdout: Holdout | None = key(None, "The share or count of the source's rows to hold out; null: `data.holdout`")
    format: Format | None = key(None, "The source's file format; null: `data.format`")
    encoding: str | None = key(None, "The source's text encoding; null: `data.encoding`")
    text_field: str | None = key(None, "The source's text field; null: `data.text_field`")
    ignore_fields: list[str] | None = key(None, "Fields that the source's chats do not use; null: `data.ignore_fields`")
    token_dtype: TokenDtype | None = key(None, "The source's token dtype; null: `data.token_dtype`")


class Data(Loading):
    """Text for the shipped tasks."""

    path: PathText | None = key(
        None, "Training text or token files: a file, folder, glob or `hf:NAME`; null uses `mix`, or demo text"
    )
    mix: dict[str, Source] | None = key(None, "Named sources with weights, in place of `path`")
    eval_path: PathText | None = key(None, "Evaluation data; null holds out some of `path`")
    holdout: Holdout | None = key(
        None,
        "Rows of `path`, or of each source of `mix`, to hold out for evaluation: a share below 1, or a count; "
        "null: one in 20, up to 1,024",
    )
    format: Format | None = key(None, "The format of every file; null: by its extension")
    token_dtype: TokenDtype | None = key(None, "The dtype of token files; null: from their header, else uint16")
    encoding: str | None = key(
        None, "The text encoding, such as `cp1252`, of files with no byte-order mark; null: Unicode"
    )
    text_field: str = key("text", "The field that holds a row's text")
    pair_field: str | None = key(None, "The field of a second text, for classifying pairs")
    label_field: str = key("label", "The field of a row's label, for classifying")
    tokenizer: PathText | None = key(
        None, "A hub name, folder, tokenizer.json or `bytes`; null: the run's, the model's, or one trained on `path`"
    )
    vocab_size: Tokens | None = key(None, "A trained tokenizer's largest vocabulary; null: by the size of the text")
    stride: Count | None = key(None, "Tokens between the starts of training sequences; null: no overlap")
    cache_dir: PathText | None = key(None, "The cache of tokenised text; null: $GACC_CACHE, else ~/.cache/gacc")
    seq_len: Tokens = key(
        128,
        "The sequence length in tokens; for rows and conversations, the maximum. "
        "Unless you set it, it is cut to the context length of `model.pretrained`",
    )
    mask_documents: bool = key(False, "In packed text, a token attends only within its own document")
    train_on: Literal["assistant", "last", "all"] = key(
        "assistant", "What the loss covers in a conversation: every reply, the last reply, or every token"
    )
    chat_template: PathText | None = key(
        None,
        "The chat template: `chatml`, a Jinja file, or a model's name or folder; "
        "null: that of `checkpoint.init_from`, or else the tokenizer's own",
    )
    template_args: dict[str, JsonValue] = key(
        {}, "Variables for the chat template, such as `enable_thinking`. A row's `chat_template_kwargs` adds to them"
    )
    ignore_fields: list[str] = key([], "Fields of a conversation's row or turns that are not read")
    overlong: Literal["truncate", "drop", "error"] = key(
        "truncate", "What to do with a conversation longer than `seq_len`"
    )
    packing: bool = key(True, "Pack conversations, and rows in gacc's own classifier, with no padding")
    inherited: tuple[str, ...] = Field(default=(), alias="_inherited_")
    """Keys that the user did not set. Such a `seq_len` is cut to the positions of `model.pretrained`."""


def check_sources(data: Data) -> None:
    _check_mix(data)
    _check_holdout(data)


def _check_holdout(data: Data) -> None:
    for name, section in sections(data).items():
        if section.holdout and section.eval_path:
            raise InputError(
                f"{name}.holdout and {name}.eval_path both give evaluation data. Keep one, and set the other to null."
            )
    if not data.holdout or data.mix is None:
        return
    if all(source.eval_path or source.holdout is not None for source in data.mix.values()):
        raise InputError("data.holdout is set, and each source of data.mix has an eval_path or holdout. Leave it out.")


def _check_mix(data: Data) -> None:
    if data.mix is None:
        return
    if data.path is not None:
        raise InputError("data.path and data.mix are both set. Keep one, and set the other to null.")
    if len(data.mix) > MAX_SOURCES:
        raise InputError(
            f"data.mix has {len(data.mix):,} sources, and the limit is {MAX_SOURCES}. A glob joins several."
        )
    weights = {name: source.weight for name, source in data.mix.items()}
    if "size" not in weights.values():
        check_weights("data.mix", weights)
    elif set(weights.values()) - {"size", 0}:
        raise InputError("data.mix has both numbers and `size` as weights. Give every trained source the same kind.")


def sections(data: Data) -> dict[str, Data | Source]:
    """`data` and the sources of its mix, by their dotted keys."""
    return {"data": data, **{f"data.mix.{name}": source for name, source in (data.mix or {}).items()}}


def trained_sources(data: Data) -> dict[str, float | Literal["size"]]:
    """The weights of the mix's sources that are trained on, in order of name."""
    mix = data.mix or {}
    return {name: mix[name].weight for name in sorted(mix) if mix[name].weight}


def named_paths(data: Data) -> list[str]:
    """Every path that the data is read from."""
    paths = []
    for section in sections(data).values():
        paths += [section.path, section.eval_path]
    return [path for path in paths if path]


def _check(config: Any) -> None:
    check_sources(config.data)
    if config.model is not None:
        check_revision(config.model)
        _check_sizes(config.model)
        if config.model.adapter is not None and config.model.pretrained is None:
            raise InputError("model.adapter is set, and model.pretrained is not. Name the adapter, or its base, there.")


def check_revision(model: Model) -> None:
    if model.revision is None:
        return
    if model.pretrained is None:
        raise InputError(f"model.revision={model.revision} is set, and model.pretrained is not. Name a hub model.")
    if "@" in model.pretrained:
        raise InputError(f"model.pretrained={model.pretrained} and model.revision both name a revision. Keep one.")


def _check_sizes(model: Model) -> None:
    if model.hidden and model.heads and model.hidden % model.heads:
        raise InputError(
            f"model.heads={model.heads} does not divide model.hidden={model.hidden}. Valid: {divisors(model.hidden)}."
        )
    if model.heads and model.kv_heads and model.heads % model.kv_heads:
        raise InputError(
            f"model.kv_heads={model.kv_heads} does not divide model.heads={model.heads}. "
            f"Valid: {divisors(model.heads)}."
        )
    parameters = 12 * (model.layers or 2) * (model.hidden or 128) ** 2
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"model.layers={model.layers} and model.hidden={model.hidden} make {parameters:.1e} parameters, and the "
            f"limit is {MAX_PARAMETERS:.0e}. Lower one of them."
        )


def _notes(config: Any, command: str, given: Set[str]) -> Iterator[str]:
    data: Data = config.data
    if command == "eval" and "data.path" in given and not data.eval_path:
        yield "in gacc's tasks, only the held-out share of data.path is scored. data.eval_path scores all."
    if command == "submit":
        for path in named_paths(data):
            if not _is_visible(path):  # No error: an earlier job may put it there, or only the nodes may see it.
                yield f"warning: {path} is not on this machine. The job fails unless it sees it."


def _is_visible(path: str) -> bool:
    if path.startswith("hf:") or any(map(os.path.exists, (path, f"{path}.idx"))):
        return True
    return any(glob.iglob(path, recursive=True))  # noqa: PTH207


def _is_input(name: str, text: str) -> bool:
    is_built_in = (name, text) in (("data.tokenizer", "bytes"), ("data.chat_template", "chatml"))
    return name not in ("data.cache_dir", "task.objective") and not is_built_in


SETTINGS = TaskSettings(
    model=Model,
    data=Data,
    completer="gacc.recipes.hub.adapter_keys:complete",
    check=_check,
    notes=_notes,
    replaces={"model.pretrained": ("data.tokenizer", *(f"model.{size}" for size in SIZES))},
    follows={"data.seq_len": "model.pretrained"},
    alternatives=(("data.path", "data.mix"),),
    exclusive=(("data.holdout", "data.eval_path"),),
    is_input=_is_input,
    location_keys=(
        "data.path",
        "data.token_dtype",
        "data.format",
        "data.encoding",
        "data.tokenizer",
        "data.cache_dir",
        "data.chat_template",
    ),
    speed_keys=("data.packing",),
    start_keys=("model.pretrained", "model.revision", "model.init", "model.adapter"),
    eval_keys=("data.eval_path",),
    asset_keys=("data.tokenizer",),
    assets=("tokenizer", "labels.json", "pretrained", "revisions"),
)
