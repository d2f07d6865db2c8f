"""Converts weights and settings between gacc's own models and the folders of `transformers`, in both directions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import NoneType
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.model import lora
from gacc.recipes.backbones.layers import ACTIVATIONS
from gacc.recipes.backbones.shape import LayerNormShape, require_agreement
from gacc.recipes.hub import weights
from gacc.recipes.hub.headers import read_headers
from gacc.recipes.hub.model_config import ModelConfig
from gacc.recipes.hub.original import Spelling
from gacc.recipes.hub.overrides import FOR_GENERATION, applied, like, named_in
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import Joined, StoredTensor, grown
from gacc.recipes.settings import Model

_HEADS = re.compile(r"(cls|lm_head|classifier|score|qa_outputs|multiple_choice_head)\.")
_IGNORED = re.compile(rf"^{_HEADS.pattern}|^pooler\.|_ids$|\.attn\.(masked_)?bias$")
"""Stored tensors that may go unused without a warning: other tasks' heads, and buffers that older files hold."""
_MODULE_END = re.compile(r"\.(?=(?:lora_[AB]\.)?\w+$)")
"""The dot between a module's name and that of its tensor, such as `weight` or `lora_A.weight`."""
_EMBEDDING = "embeddings.tokens.weight"
_DECODER = "head.decoder.weight"
_ONE_ROW_PER_TOKEN = (_EMBEDDING, "head.decoder.bias")
_Size = Annotated[int, Field(ge=1)]
_KINDS: dict[type, Any] = {str: str, float: Annotated[float, Field(ge=0, lt=1)], int: _Size, NoneType: _Size | None}
"""The valid values of a setting, by the type of its default."""
_USE_HF = "Train it with +recipe=hf."


@dataclass(frozen=True)
class Format:
    """How `transformers` stores one kind of model."""

    model_type: str
    prefix: str
    """The start of the names of the body's tensors. A file that has only the body leaves it out."""
    settings: Mapping[str, tuple[str, Any]]
    """Maps a field of `LayerNormShape` to its key in `config.json` and that key's default."""
    other_dropouts: Mapping[str, str]
    """Maps a field of `LayerNormShape` to the key of a rate that may differ from `dropout`."""
    fixed: Mapping[str, Any]
    """Keys of `config.json`, with the only value that gacc's model computes."""
    modules: Mapping[str, tuple[str, ...]]
    """Maps a module's name in gacc to its names in `transformers`, with `{}` for a block's number.

    Where there are several, as for query, key and value, gacc's module joins them along the outputs.
    """
    ties: Mapping[str, str]
    """Maps a stored name to that of the tensor which it is tied to."""
    decoder: str
    """The name in `transformers` of the layer that gives the logits."""
    not_a_head: tuple[str, ...] = ()
    """Modules that gacc has in the head and `transformers` has in the body."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as [inputs, outputs]."""

    def lacks(self, config: Mapping[str, Any]) -> str | None:
        """What a `config.json` asks for that gacc's model does not compute."""
        for key, only in self.fixed.items():
            if config.get(key, only) != only:
                return f"it has {key}={config[key]}"
        activation_key, _ = self.settings["activation"]
        activation = config.get(activation_key)
        if isinstance(activation, str) and activation not in ACTIVATIONS:
            return f"its activation is {activation}"
        return None

    def shape(self, source: ModelConfig, keys: Model) -> LayerNormShape:
        """The shape that the source's `config.json` describes, checked against the run's `model` keys."""
        config = source.config
        model_type = config.get("model_type", self.model_type)
        if model_type != self.model_type:
            raise source.error(f"it is a {model_type} model, and this recipe loads {self.model_type} models. {_USE_HF}")
        lacking = self.lacks(config)
        if lacking:
            cause = f"with {named_in(lacking, source.overrides)}, " if source.overrides else ""
            raise source.error(f"{cause}{lacking}, which gacc's own model lacks. {_USE_HF}")

        values = self._shape_fields(source)
        require_agreement(keys, values["layers"], values["hidden"], values["heads"], values["heads"], values["ffn"])
        if keys.dropout is not None:
            values["dropout"] = keys.dropout
        else:
            for field, key in self.other_dropouts.items():
                if _is_valid(config.get(key), default=0.0):
                    values[field] = config[key]
        if source.overrides and values["hidden"] % values["heads"]:
            heads_key, _ = self.settings["heads"]
            raise source.config_error(f"{heads_key}={values['heads']}, which does not divide {values['hidden']}")
        return LayerNormShape.of(**values)

    def overridden(self, source: ModelConfig) -> dict[str, Any]:
        """The stored keys with the overrides. Those of a type that `transformers` must build are left to it."""
        stored = source.stored_config
        if stored.get("model_type", self.model_type) != self.model_type:
            return stored
        defaults = dict(self.settings.values()) | dict.fromkeys(self.other_dropouts.values(), 0.0)
        defaults["initializer_range"] = 0.02
        kinds = {key: _KINDS[type(default)] for key, default in defaults.items()}
        kinds |= {key: type(only) for key, only in self.fixed.items()} | FOR_GENERATION
        checked = []
        for override in source.overrides:
            if override.name not in kinds:
                raise override.unknown(f"gacc's own {self.model_type}", kinds, " +recipe=hf takes all the type's keys.")
            checked.append(like(override, defaults.get(override.name)))
            checked[-1].checked(kinds[override.name])
        return applied(stored, checked)

    def _shape_fields(self, source: ModelConfig) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for field, (key, default) in self.settings.items():
            value = source.config.get(key)
            if value is None:
                value = default
            elif not _is_valid(value, default):
                raise source.error(f"its config.json has {key}={value!r}, which is not a valid value.")
            values[field] = value
        if values["ffn"] is None:
            values["ffn"] = 4 * values["hidden"]
        return values

    def config(self, shape: LayerNormShape) -> dict[str, Any]:
        settings = {key: getattr(shape, field) for field, (key, _) in self.settings.items()}
        dropouts = {key: shape.rate(field) for field, key in self.other_dropouts.items()}
        return {"model_type": self.model_type, "tie_word_embeddings": True, **settings, **dropouts}

    def match(
        self, model: nn.Module, source: Pretrained, vocab_size: int, new: tuple[str, ...] = ()
    ) -> dict[str, Joined]:
        """Where the files hold each parameter, for `vocab_size` tokens, unless its name starts with one of `new`."""
        found = read_headers(source)
        if found is None:
            return {}
        stored = {self._canonical(name): tensor for name, tensor in found.items()}
        self._merge_ties(stored, source)

        report = weights.LoadReport()
        head = []
        matched = {}
        for name, parameter in model.named_parameters():
            if name.startswith(new):
                continue
            if self._is_in_their_head(name):
                head += self._their_names(name)
            parts = self._take_parts(name, parameter.shape, vocab_size, stored, report)
            if parts:
                matched[name] = Joined(tuple(parts))
        report.unused = [name for name in stored if not _IGNORED.search(name)]
        report.enforce(source, head, self._tensor_sizes)
        return matched

    def _tensor_sizes(self, source: ModelConfig) -> dict[str, Any]:
        """The settings that give the tensors their shapes."""
        values = self._shape_fields(source)
        return {field: values.get(field) for field in ("layers", "hidden", "ffn", "vocab_size", "positions", "types")}

    def _take_parts(
        self,
        name: str,
        shape: Sequence[int],
        vocab_size: int,
        stored: dict[str, StoredTensor],
        report: weights.LoadReport,
    ) -> list[StoredTensor | Joined]:
        """Removes from `stored` the tensors that make up a parameter. The missing and misshapen go into `report`."""
        their_names = self._their_names(name)
        rows = shape[0] // len(their_names)
        stored_rows = vocab_size if name in _ONE_ROW_PER_TOKEN else rows
        expected = (stored_rows, *shape[1:])
        is_transposed = self._is_transposed(name)
        if is_transposed:
            expected = expected[::-1]

        parts = []
        for their_name in their_names:
            part = stored.pop(self._canonical(their_name), None)
            if part is None:
                report.missing.append(their_name)
                continue
            part.require_unquantised()
            if part.shape != expected:
                report.misshapen.append((their_name, part.shape, expected))
                continue
            parts.append(grown(part.t() if is_transposed else part, rows))
        return parts

    def _is_in_their_head(self, name: str) -> bool:
        return name.startswith("head.") and _module_of(name) not in self.not_a_head

    def _merge_ties(self, stored: dict[str, StoredTensor], source: Pretrained) -> None:
        """Leaves each tied tensor under one name. A file may hold it under either, or both."""
        for alias, tied_to in self.ties.items():
            if alias not in stored:
                continue
            tensor = stored.pop(alias)
            if tied_to not in stored:
                stored[tied_to] = tensor
            elif not stored[tied_to].equals(tensor):
                raise source.error(f"its {alias} differs from {tied_to}, and gacc's own model ties them. {_USE_HF}")

    def spelling(self, names: Iterable[str], model: nn.Module, keeps_head: bool) -> Spelling:
        """How the stored `names` relate to `model`. Unless `keeps_head`, they were saved for another task."""
        used: set[str] = set()
        for name, _ in model.named_parameters():
            if _pattern(_module_of(name)) in self.modules:
                used.update(map(self._canonical, self._their_names(name)))
        if _DECODER in model.state_dict():
            used.update(self.ties)
        unused = [name for name in names if self._canonical(name) not in used]
        if not keeps_head:
            unused = [name for name in unused if not _HEADS.match(name)]
        return Spelling(self._canonical, unused, self.prefix)

    def converted(self, state: LazyState) -> tuple[LazyState, list[str]]:
        """The tensors as `transformers` holds them, and those among them that are tied copies."""
        tensors = self.renamed(state.tensors)
        tied = []
        if state.ties(_DECODER, _EMBEDDING):  # A merged adapter on the decoder unties it.
            tied = [name for name in tensors if name.startswith(f"{self.decoder}.")]
        return replace(state, tensors=tensors), tied

    def renamed(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Tensors, adapters among them, as `transformers` and `peft` hold them. Joined layers share one `lora_A`."""
        renamed = {}
        for name, tensor in tensors.items():
            module, kind = _MODULE_END.split(name, maxsplit=1)
            if module == "head.decoder":
                renamed[f"{self.decoder}.{kind}"] = tensor
                if kind != "bias":  # BERT stores that under a second name too.
                    continue
            their_modules = self.their_modules(module)
            for index, their_module in enumerate(their_modules):
                part = tensor
                if kind != lora.DOWN:
                    part = part.map(partial(_chunk, index, len(their_modules)))
                if self._is_transposed(name) and not lora.is_adapter(name):
                    part = part.map(Tensor.t)
                renamed[f"{their_module}.{kind}"] = part
        return renamed

    def their_modules(self, module: str) -> list[str]:
        """The names in `transformers` of one of gacc's modules."""
        numbers = re.findall(r"\d+", module)
        return [their.format(*numbers) for their in self.modules[_pattern(module)]]

    def _their_names(self, name: str) -> list[str]:
        module, _, kind = name.rpartition(".")
        return [f"{their}.{kind}" for their in self.their_modules(module)]

    def _canonical(self, name: str) -> str:
        """A stored name without `prefix`, and with `weight` and `bias` for the `gamma` and `beta` of older files."""
        name = name.removeprefix(self.prefix)
        name = re.sub(r"\.gamma$", ".weight", name)
        return re.sub(r"\.beta$", ".bias", name)

    def _is_transposed(self, name: str) -> bool:
        return self.transposed and name.startswith("blocks.")


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _pattern(module: str) -> str:
    """A module's name with `{}` for its block's number."""
    return re.sub(r"\d+", "{}", module)


def _chunk(index: int, count: int, tensor: Tensor) -> Tensor:
    return tensor.chunk(count)[index]


def _is_valid(value: object, default: object) -> bool:
    """Whether a setting is of its default's kind: a name, a rate or a size."""
    if isinstance(default, str):
        return isinstance(value, str)
    if isinstance(default, float):
        return isinstance(value, int | float) and 0 <= value < 1
    return isinstance(value, int) and value > 0
