"""The base class of backbones."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks
from gacc.launcher.model.first_weights import Initialise, Start
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.task import Batch, Divisible, Gather, Mixture, TokenWise
from gacc.recipes.backbones import feed_forwards
from gacc.recipes.backbones.cache import Cache
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stage import Stage
from gacc.recipes.data.corpus import Style
from gacc.recipes.hub import hub, library_config
from gacc.recipes.hub.adapter_folder import AdapterFolder
from gacc.recipes.hub.dropped_overrides import warn_of_dropped
from gacc.recipes.hub.model_config import ModelConfig
from gacc.recipes.hub.original import Original
from gacc.recipes.hub.overrides import parsed, renamed
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import Model, check_revision
from gacc.recipes.validation import validated

State = Mapping[str, Tensor]

_RECIPES = {"causal": "llama", "masked": "bert", "labelled": "classify"}
"""A recipe with each style of model."""


class Backbone(ABC):
    """A family of models: how one is built, initialised, run, split and exported.

    Making a backbone reads no weights, since `gacc export` and `gacc plan` may have none.
    """

    styles: ClassVar[tuple[Style, ...]]
    """The kinds of head that its models can have."""
    is_native: ClassVar[bool] = False
    """Whether its models are made of gacc's layers, which key their own dropout and decide nothing on the host."""
    config_aliases: ClassVar[Mapping[str, str]] = {}
    """Other names that `model.config` may use for keys of the family's `config.json`."""

    why_unpackable: str | None = None
    """Why the model cannot keep packed sequences apart, once a build has found that it cannot."""
    why_unshared: str | None = None
    """Why its packed sequences cannot share their first tokens, once a build has found that they cannot."""
    cached_rows = 0
    """How many rows the model continues at once with a key-value cache. 0 if it has none, or none has been tried."""

    def __init__(self, model: Mapping[str, Any], run_dir: Path | None = None, *, init_run: Path | None = None) -> None:
        """Takes the `model` keys. `init_run` is the run folder of `checkpoint.init_from`."""
        self.keys = validated(Model, model, "model")
        self.run_dir = run_dir
        self.init_run = init_run
        check_revision(self.keys)
        if self.keys.pretrained and self.keys.revision:  # The corpus fetches the tokenizer by this name too.
            name = hub.at_revision(self.keys.pretrained, self.keys.revision, run_dir)
            self.keys = self.keys.model_copy(update={"pretrained": name})
        self.overrides = renamed(parsed(self.keys.config, self.keys.dropout), self.config_aliases)
        warn_of_dropped(self.overrides, init_run, run_dir)
        self.source: Pretrained | None = None
        if self.keys.pretrained:
            with_weights = self.keys.init == "pretrained"
            adapter = AdapterFolder(self.keys.adapter, run_dir, [init_run]) if self.keys.adapter else None
            self.source = Pretrained(
                self.keys.pretrained, run_dir, with_weights, self.overrides, self.overridden, adapter
            )

    @property
    def tokenizer_name(self) -> str | None:
        """The name to load the tokenizer of `model.pretrained` by, if that is set."""
        return None if self.source is None else self.source.tokenizer_name

    @classmethod
    def overridden(cls, source: ModelConfig) -> dict[str, Any]:
        """The stored keys with those of `model.config`. Refuses one that this family would not act on."""
        return library_config.overridden(source)

    def text_settings(self) -> dict[str, Any]:
        """The keys of the text model in the `config.json` of `model.pretrained`, if that is set."""
        if self.source is None:
            return {}
        return self.source.config.get("text_config") or self.source.config

    # What the data must fit.

    @abstractmethod
    def fitted_length(self, seq_len: int) -> int:
        """`seq_len`, or the positions of `model.pretrained` if those are fewer."""

    @abstractmethod
    def stored_vocab_size(self, seq_len: int) -> int | None:
        """The vocabulary of `model.pretrained`, if that is set. Refuses a model that has no room for `seq_len`."""

    def require_style(self, style: Style) -> None:
        """Refuses an objective that needs a kind of head which this model cannot have."""
        if style not in self.styles:
            raise InputError(
                f"task.objective needs a {style} model, and this recipe's is {' or '.join(self.styles)}. "
                f"Use +recipe={_RECIPES[style]}."
            )

    def require_valid(self, spec: ModelSpec) -> None:  # noqa: B027
        """Refuses `model` keys from which no model can be built."""

    @property
    def token_types(self) -> int:
        """How many token types the model tells apart."""
        return 0

    @property
    def mixture(self) -> Mixture | None:
        """The shape of the built model's mixture of experts, if it is one."""
        return None

    # Building.

    @property
    def builds_on_meta(self) -> bool:
        """Whether `initialise` describes every parameter, so that no rank need build the whole model."""
        return True

    @abstractmethod
    def build(self, spec: ModelSpec, initialise: Initialise) -> nn.Module:
        """The model. Its parameters are on the meta device in a meta build, and else filled by `initialise`."""

    @abstractmethod
    def blank(self, spec: ModelSpec) -> nn.Module:
        """The model with random weights, for which no file of weights is read."""

    @abstractmethod
    def initialise(self, name: str, shape: tuple[int, ...]) -> Start:
        """A parameter's first values."""

    def verify(self, spec: ModelSpec, model: Any) -> None:  # noqa: B027
        """Checks a model from a meta build once it has its weights."""

    def verify_stage(self, spec: ModelSpec, stage: Stage, gather: Gather) -> None:  # noqa: B027
        """`verify`, for a rank that has only one of `stages`."""

    def try_packing(self, spec: ModelSpec) -> None:  # noqa: B027
        """Sets `why_unpackable` as far as that can be told without weights."""

    def blocks(self, model: Any) -> list[nn.Module]:
        return blocks.listed(model)

    def token_wise(self, model: Any, longest: int) -> list[TokenWise]:
        """The feed-forwards that may run in tiles, in a model whose sequences have up to `longest` tokens."""
        return list(feed_forwards.find(blocks.listed(model), longest))

    def stages(self, model: Any, count: int, workload: Workload) -> Sequence[Stage]:
        """The model in `count` parts of about equal work."""
        raise InputError(
            f"pipeline.stages={count}, but a classifier from transformers cannot be split into stages. "
            "Use pipeline.stages=1 with sharding.stage=3."
        )

    def width(self, model: Any) -> int:
        """That of the hidden states between two stages."""
        raise NotImplementedError

    def divisible(self, model: Any) -> Divisible:
        """What the ranks along each `parallel` axis could share."""
        return Divisible.by_none("only the models of +recipe=llama, sft and hf can be split. Leave the key out")

    def parallelise(self, model: Any, groups: Groups, splits_vocabulary: bool = True) -> list[str]:
        """Splits the model along the axes that `divisible` allows. Returns notes for the summary."""
        raise NotImplementedError

    def token_layers(self, model: Any) -> Sequence[nn.Module | None]:
        """The embedding and the head, if LoRA can train single rows of them."""
        return ()

    def new_parameters(self, model: Any) -> list[str]:
        """The parameters of a head that pretraining did not give."""
        return []

    # Running.

    def extra_fields(self, batch: Batch) -> Batch:
        """Fields that let the model skip padding, worked out on the host from the finished batch."""
        return {}

    @abstractmethod
    def outputs(self, model: Any, batch: Batch) -> Outputs:
        """Runs the model on a batch."""

    @abstractmethod
    def flops_per_token(self, model: Any, workload: Workload) -> float:
        """The FLOPs of forward and backward."""

    # Generating.

    def try_cache(self, module: nn.Module, gather: Gather) -> None:  # noqa: B027
        """Sets `cached_rows`, where only a trial of the model or of this rank's pipeline stage can tell."""

    def join_layers(self, model: Any) -> None:  # noqa: B027
        """Joins the layers that share an input, in a model whose weights will not change again."""

    def new_cache(self) -> Cache:
        raise NotImplementedError

    def last_position(self, spec: ModelSpec) -> int | None:
        """How many positions the model has learnt. None if it has no table of them, and so takes any length."""
        return None

    # Describing and exporting.

    @abstractmethod
    def title(self, spec: ModelSpec) -> str: ...

    def describe(self, spec: ModelSpec) -> dict[str, str]:
        """More lines for the summary."""
        return {}

    def signature(self, spec: ModelSpec) -> dict[str, str]:
        """The settings that change what the weights mean, but not their shapes."""
        return {}

    @abstractmethod
    def export(self, spec: ModelSpec, state: State, folder: Path) -> None:
        """Writes the weights and `config.json`, as `transformers` reads them."""

    def peft_adapter(self, spec: ModelSpec, adapter: PeftAdapter) -> PeftAdapter:
        """The adapter under the names that its layers have in `transformers`."""
        return adapter.without_tied_rows()

    @abstractmethod
    def unused_tensors(self, spec: ModelSpec, original: Original) -> Collection[str]:
        """The stored tensors that do not train, and that an export takes over as they are."""
