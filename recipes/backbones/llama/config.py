"""Reading and writing the `config.json` of each model type. A class's fields are that type's keys and defaults."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gacc.launcher.errors import InputError
from gacc.recipes.backbones.llama import rope
from gacc.recipes.backbones.llama.harmless import is_harmless
from gacc.recipes.backbones.llama.shape import LlamaShape
from gacc.recipes.hub import config_file
from gacc.recipes.hub.model_config import ModelConfig, NewConfig
from gacc.recipes.hub.overrides import require_window_in_use
from gacc.recipes.settings import Layers, Tokens, Width

Length = Annotated[int, Field(ge=1)]
SettingsT = TypeVar("SettingsT", bound=BaseModel)

_ROPES_OF_TRANSFORMERS = ("dynamic", "longrope", "proportional")
_QUANTISATION = "quantization_config"
"""This key does not change the model's shape. It says only how the weights are stored."""
_MAX_SHOWN_CHARACTERS = 60


class Unsupported(InputError):
    """Raised for a setting that the native model does not compute, and `transformers` may."""

    def __init__(self, source: ModelConfig, key: str, value: object) -> None:
        self.problem = str(source.error(source.config_has(f"{_shown(key, value)}, which gacc's own Llama lacks")))
        fix = "a model.pretrained and +recipe=hf" if isinstance(source, NewConfig) else "+recipe=hf"
        super().__init__(f"{self.problem}. Train it with {fix}.")


class _Config(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)
    architecture: ClassVar[str]

    vocab_size: Tokens = 32000
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Layers = 32
    num_attention_heads: Width = 32
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    max_position_embeddings: Length = 2048
    initializer_range: rope.NonNegative = 0.02
    rms_norm_eps: rope.NonNegative = 1e-6
    attention_dropout: Annotated[float, Field(ge=0, lt=1)] | None = 0.0
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def particulars(self) -> dict[str, Any]:
        """The fields of `LlamaShape` in which this type differs from the others."""
        raise NotImplementedError


class _Llama(_Config):
    architecture = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def particulars(self) -> dict[str, Any]:
        biases = {"qkv_bias": self.attention_bias, "output_bias": self.attention_bias, "mlp_bias": self.mlp_bias}
        return {"sliding": (False,) * self.num_hidden_layers, **biases}


class _Mistral(_Config):
    architecture = "MistralForCausalLM"

    intermediate_size: Width = 14336
    num_key_value_heads: Width | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096

    def particulars(self) -> dict[str, Any]:
        has_window = self.sliding_window is not None
        return {"sliding": (has_window,) * self.num_hidden_layers, "window": self.sliding_window}


class _Qwen2(_Config):
    architecture = "Qwen2ForCausalLM"

    vocab_size: Tokens = 151936
    intermediate_size: Width = 22016
    num_key_value_heads: Width | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    def particulars(self) -> dict[str, Any]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            sliding = [layer_type == "sliding_attention" for layer_type in self.layer_types]
        elif window is not None:
            sliding = [layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]
        else:
            sliding = [False] * self.num_hidden_layers
        return {"sliding": tuple(sliding), "window": window, "qkv_bias": True}


class _Qwen3(_Qwen2):
    architecture = "Qwen3ForCausalLM"

    head_dim: Width = 128
    attention_bias: bool = False

    def particulars(self) -> dict[str, Any]:
        biases = {"qkv_bias": self.attention_bias, "output_bias": self.attention_bias}
        return super().particulars() | biases | {"qk_norm": True}


TYPES: dict[str, type[_Config]] = {"llama": _Llama, "mistral": _Mistral, "qwen2": _Qwen2, "qwen3": _Qwen3}


def read(source: ModelConfig) -> LlamaShape:
    """The shape that a model's `config.json` describes. Raises `Unsupported` unless every key is accounted for."""
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str):
        raise source.error(f"its config.json has no model_type. gacc's own Llama computes {', '.join(TYPES)}.")
    if model_type not in TYPES:
        raise Unsupported(source, "model_type", model_type)
    config = _validated(TYPES[model_type], source.config, source)
    rotary = _rope(config, source)
    _require_known_keys(config, source)
    shape = _shape(config, rotary)
    problem = _contradiction(config, shape)
    if problem:
        raise source.config_error(problem)
    layer_types = ["sliding_attention" if slides else "full_attention" for slides in shape.sliding]
    require_window_in_use(source.overrides, source.config, layer_types)
    return shape


def _require_known_keys(config: _Config, source: ModelConfig) -> None:
    for key, value in source.config.items():
        is_read = key in type(config).model_fields
        if not (is_read or key == _QUANTISATION or is_harmless(key, value)):
            raise Unsupported(source, key, value)
    for layer_type in source.config.get("layer_types") or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise Unsupported(source, "layer_types", layer_type)


def _shape(config: _Config, rotary: rope.Rope) -> LlamaShape:
    particulars = config.particulars()
    return LlamaShape(
        layers=len(particulars["sliding"]),
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        ffn=config.intermediate_size,
        vocab_size=config.vocab_size,
        positions=config.max_position_embeddings,
        rope=rotary,
        tied=config.tie_word_embeddings,
        norm_eps=config.rms_norm_eps,
        dropout=config.attention_dropout or 0.0,
        padding_idx=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        init_std=config.initializer_range,
        **particulars,
    )


def _rope(config: _Config, source: ModelConfig) -> rope.Rope:
    """The rotary settings in either spelling. Where a file has both, the older wins, as it does in `transformers`."""
    section = "rope_scaling" if config.rope_scaling else "rope_parameters"
    given = dict(getattr(config, section) or {})
    older_type = given.pop("type", "default")
    rope_type = given.pop("rope_type", older_type)
    rope_class = _rope_class(rope_type, f"{section}.rope_type", source)
    for key, value in given.items():
        rotates_whole_heads = key == "partial_rotary_factor" and value == 1
        if key not in rope_class.model_fields and not rotates_whole_heads:
            raise Unsupported(source, f"{section}.{key}", value)

    theta = 10_000.0 if config.rope_theta is None else config.rope_theta
    given = {"rope_theta": theta} | given
    length = config.max_position_embeddings
    original_length = given.setdefault("original_max_position_embeddings", length)
    has_null_factor = "factor" in given and given["factor"] is None
    if rope_type == "yarn" and has_null_factor and isinstance(original_length, int) and original_length > 0:
        given["factor"] = length / original_length
    return _validated(rope_class, given, source, section)


def _rope_class(rope_type: object, key: str, source: ModelConfig) -> type[rope.Rope]:
    if rope_type in _ROPES_OF_TRANSFORMERS:
        raise Unsupported(source, key, rope_type)
    if not isinstance(rope_type, str) or rope_type not in rope.TYPES:
        raise source.error(
            f"its config.json has {_shown(key, rope_type)}, an unknown rotary type. "
            f"Valid: {', '.join(rope.TYPES)}, and through transformers {', '.join(_ROPES_OF_TRANSFORMERS)}."
        )
    return rope.TYPES[rope_type]


def _validated(kind: type[SettingsT], values: Mapping[str, Any], source: ModelConfig, section: str = "") -> SettingsT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        path = [section, *first["loc"][:1]]
        key = ".".join(str(part) for part in path if part)
        found = f"no {key}" if first["type"] == "missing" else _shown(key, first["input"])
        raise source.config_error(f"{found}: {first['msg']}") from None


def _contradiction(config: _Config, shape: LlamaShape) -> str | None:
    """Describes the first settings that no model can have together, if there are any."""
    if shape.heads % shape.kv_heads:
        return f"num_key_value_heads={shape.kv_heads}, which does not divide num_attention_heads={shape.heads}"
    if shape.head_dim % 2 or not shape.head_dim:
        return f"a head_dim of {shape.head_dim}, and rotary positions turn pairs"
    if shape.layers != config.num_hidden_layers:
        return f"{shape.layers} layer_types for num_hidden_layers={config.num_hidden_layers}"
    if any(shape.sliding) and shape.window is None:
        return "sliding_attention among its layer_types, without both use_sliding_window and a sliding_window"
    if config.pad_token_id is not None and not -shape.vocab_size <= config.pad_token_id < shape.vocab_size:
        return f"pad_token_id={config.pad_token_id}, outside its vocab_size={shape.vocab_size}"
    return None


def _shown(key: str, value: object) -> str:
    text = json.dumps(value)
    if len(text) > _MAX_SHOWN_CHARACTERS:
        text = text[: _MAX_SHOWN_CHARACTERS - 3] + "..."
    return f"{key}={text}"


def architecture(source: ModelConfig) -> str:
    return TYPES[source.config["model_type"]].architecture


def written(shape: LlamaShape, source: ModelConfig | None) -> dict[str, Any]:
    """The `config.json` of an export: that of `source`, with what training changed."""
    if source is None:
        dtypes = dict.fromkeys(("dtype", "torch_dtype"))  # Writing the file fills them in.
        return {"model_type": "llama", "architectures": [_Llama.architecture], **dtypes, **_keys(shape)}
    config = config_file.with_architecture(source.config, architecture(source))
    if "rope_parameters" in config:  # `transformers` 4 reads only the older spelling.
        config["rope_theta"] = shape.rope.rope_theta
        if not config.get("rope_scaling"):
            config["rope_scaling"] = shape.rope.scaling()
    return config | config_file.changes(_keys(read(source)), _keys(shape))


def _keys(shape: LlamaShape) -> dict[str, Any]:
    return {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden,
        "hidden_act": "silu",
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": shape.positions,
        "initializer_range": shape.init_std,
        "rms_norm_eps": shape.norm_eps,
        "attention_dropout": shape.dropout,
        "tie_word_embeddings": shape.tied,
        "pad_token_id": shape.padding_idx,
        "rope_theta": shape.rope.rope_theta,
        "rope_scaling": shape.rope.scaling(),
    }
