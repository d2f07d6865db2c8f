"""An adapter in the form that `peft` saves, which a LoRA run starts from, and where its tensors go in a model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import experts, frozen_teacher
from gacc.launcher.model.first_weights import WeightSource, made_once
from gacc.launcher.model.linear_layers import is_linear, is_transposed
from gacc.launcher.task.abilities import supports
from gacc.ops.torch_private import own_parameters

ROWS = ".token_adapter.trainable_tokens_delta"
"""The end of `peft`'s name for a layer's trained rows. Despite the name, it holds their values, not a delta."""
_FACTOR = re.compile(r"(?P<module>.+?)(?P<inner>(\.base_layer)*)\.(?P<factor>lora_[AB]\.weight)")
_FACTORS = ("lora_A.weight", "lora_B.weight")
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer)(?=\.)")
_NESTING = re.compile(r"^((language_)?model\.)+")
"""The start of a name, which differs between a text model and the class that also has towers."""
_MERGE = "Merge the adapter with peft's merge_and_unload, and name the merged model."


class Stored(WeightSource, Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def is_float(self) -> bool: ...

    def load(self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Computed:
    """A `WeightSource` of one tensor that has to be made whole."""

    make: Callable[[], Tensor]

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        values = made_once(self, lambda: self.make().reshape(-1))
        out.copy_(values[offset : offset + len(out)])


@dataclass
class Fit:
    """What an adapter gives to one model, by that model's names."""

    layers: set[str] = field(default_factory=set)
    """The linear layers that have adapters."""
    stacks: set[str] = field(default_factory=set)
    factors: dict[str, WeightSource] = field(default_factory=dict)
    whole: dict[str, Stored] = field(default_factory=dict)
    """The model's own parameters and buffers that the adapter replaces."""
    trained: set[str] = field(default_factory=set)
    """The parameters that train whole."""
    rows: dict[str, tuple[Sequence[int], Stored]] = field(default_factory=dict)
    """By the name of a table, its trained tokens and their rows."""

    @property
    def token_ids(self) -> list[int]:
        return list(dict.fromkeys(id for ids, _ in self.rows.values() for id in ids))


@dataclass
class PeftStart:
    name: str
    """What messages call the adapter."""
    tensors: Mapping[str, Stored]
    """By their names in the file, without `base_model.model.`."""
    rank: int
    dropout: float
    target_modules: Sequence[str] | str | None
    targets_all_matches: bool
    """Whether every layer that `target_modules` names has an adapter."""
    target_parameters: Sequence[str]
    modules_to_save: Sequence[str]
    token_ids: Sequence[int] | Mapping[str, Sequence[int]]
    keeps_ties: bool
    was_tied_to: dict[str, str] = field(default_factory=dict)
    """For each parameter that `untie` has made, the name that the task knows its values by."""

    def error(self, problem: str) -> InputError:
        return InputError(f"The adapter {self.name}: {problem}")

    def trained_tokens(self) -> list[int]:
        if isinstance(self.token_ids, Mapping):
            return [id for ids in self.token_ids.values() for id in ids]
        return list(self.token_ids)

    def untie(self, model: nn.Module) -> None:
        """Unties a weight whose holders the adapter gives different values, as `modules_to_save` does in `peft`."""
        if self.keeps_ties:
            return
        with frozen_teacher.left_out(model):
            places = _Places(model)
        given = {places.tensor(_WRAPPERS.sub("", key)): tensor for key, tensor in self.tensors.items()}
        for name, first in places.first_names.items():
            holder, _, own_name = name.rpartition(".")
            is_copied = self._is_saved(name) or self._is_saved(first)
            if name == first or not is_copied or _are_equal(given.get(name), given.get(first)):
                continue
            tied = places.tensors[name]
            setattr(places.modules[holder], own_name, nn.Parameter(tied.detach().clone(), tied.requires_grad))
            self.was_tied_to[name] = first

    def fit(self, model: nn.Module) -> Fit:
        """Finds the place of every tensor, or refuses. The model may have its adapters already, but must be whole."""
        with frozen_teacher.left_out(model):
            places = _Places(model)
        fit = Fit()
        for key, tensor in self.tensors.items():
            if match := _FACTOR.fullmatch(key):
                self._fit_factor(match, tensor, places, fit)
            elif key.endswith(ROWS):
                self._fit_rows(key, tensor, places, fit)
            else:
                self._fit_whole(key, tensor, places, fit)
        fit.trained = {first for name, first in places.first_names.items() if self._is_saved(name)}
        self._require_complete(places, fit)
        return fit

    def _is_saved(self, name: str) -> bool:
        """Whether a parameter lies in one of `modules_to_save`."""
        for module in self.modules_to_save:
            if f".{module}." in f".{name}" or _NESTING.sub("", name).startswith(_NESTING.sub("", f"{module}.")):
                return True
        return False

    def _fit_factor(self, match: re.Match[str], tensor: Stored, places: "_Places", fit: Fit) -> None:
        key = match[0]
        name = places.module(match["module"])
        module = None if name is None else places.modules[name]
        depth = match["inner"].count(".")
        is_down = match["factor"] == _FACTORS[0]
        if name is not None and module is not None and experts.is_stacked(module):
            self._fit_stack(match, name, module, tensor, fit)
            return
        if name is None or module is None or depth or not is_linear(module):
            raise self._misfit(key)
        if not self._is_target(match["module"]):
            raise self.error(f"it has {key}, and its target_modules leave that layer out. Restore its config.")
        outputs, inputs = own_parameters(module)["weight"].shape
        if is_transposed(module):
            inputs, outputs = outputs, inputs
        self._require_shape(key, tensor, (self.rank, inputs) if is_down else (outputs, self.rank))
        fit.layers.add(name)
        fit.factors[f"{name}.{match['factor']}"] = tensor

    def _fit_stack(self, match: re.Match[str], name: str, module: nn.Module, tensor: Stored, fit: Fit) -> None:
        """`peft` wraps the experts once for each projection, with the last one's wrapper outermost."""
        projections = [
            projection
            for projection in reversed(experts.projections(module))
            if _ends_with_any(f"{match['module']}.{projection}", self.target_parameters)
        ]
        depth = match["inner"].count(".")
        if depth >= len(projections):
            raise self._misfit(match[0])
        stack = f"{name}.{projections[depth]}"
        count, outputs, inputs = own_parameters(module)[projections[depth]].shape
        if module.is_transposed:
            inputs, outputs = outputs, inputs
        source: WeightSource = tensor
        if match["factor"] == _FACTORS[0]:
            self._require_shape(match[0], tensor, (count * self.rank, inputs))
        else:
            self._require_shape(match[0], tensor, (outputs, self.rank * count))
            source = Computed(partial(_by_expert, tensor, count))
        fit.stacks.add(stack)
        fit.factors[f"{stack}{experts.ADAPTERS}.{match['factor']}"] = source

    def _fit_rows(self, key: str, tensor: Stored, places: "_Places", fit: Fit) -> None:
        layer = key.removesuffix(ROWS)
        name = places.tensor(f"{layer}.weight")
        if name not in places.first_names:
            raise self._misfit(key)
        table = places.first_names[name]
        if table in fit.rows:  # A tied head has the embedding's.
            return
        ids = self.token_ids
        if isinstance(ids, Mapping):
            ids = next((own for target, own in ids.items() if layer.endswith(target)), [])
        tokens, width = places.tensors[table].shape
        self._require_shape(key, tensor, (len(ids), width))
        if max(ids, default=0) >= tokens:
            raise self.error(f"it trains the token {max(ids):,}, beyond the model's vocabulary of {tokens:,}.")
        fit.rows[table] = ids, tensor

    def _fit_whole(self, key: str, tensor: Stored, places: "_Places", fit: Fit) -> None:
        if ".lora_embedding_" in key:
            raise self.error(f"it has {key}, and gacc has no LoRA on embeddings. {_MERGE}")
        name = places.tensor(_WRAPPERS.sub("", key))
        if name is None:
            raise self._misfit(key)
        if name in places.first_names and not tensor.is_float:
            raise self.error(f"its {key} is quantised. {_MERGE}")
        self._require_shape(key, tensor, tuple(places.tensors[name].shape))
        fit.whole[places.first_names.get(name, name)] = tensor

    def _is_target(self, layer: str) -> bool:
        targets = self.target_modules
        if isinstance(targets, str):
            try:
                return targets == "all-linear" or re.fullmatch(targets, layer) is not None
            except re.error as error:
                raise self.error(f"its target_modules is no regular expression: {error}.") from None
        return targets is None or _ends_with_any(layer, targets)

    def _require_complete(self, places: "_Places", fit: Fit) -> None:
        """Refuses a file that lacks some of what the config names. `peft` would draw or copy that, with a warning."""
        layers = set(fit.layers)
        if self.targets_all_matches and isinstance(self.target_modules, list):
            for name, module in places.modules.items():
                if is_linear(module) and self._is_target(name) and not self._is_saved(f"{name}.weight"):
                    layers.add(name)
        holders = [*sorted(layers), *(stack + experts.ADAPTERS for stack in sorted(fit.stacks))]
        wanted = [f"{holder}.{factor}" for holder in holders for factor in _FACTORS]
        missing = [name for name in wanted if name not in fit.factors]
        missing += sorted(fit.trained - fit.whole.keys())
        if self.trained_tokens() and not fit.rows:
            missing.append("trainable_tokens_delta")
        if not holders:
            missing.append(_FACTORS[0])
        if missing:
            raise self.error(f"its weights have no {missing[0]}, which its config asks for. Save or copy it again.")

    def _require_shape(self, key: str, tensor: Stored, wanted: tuple[int, ...]) -> None:
        if tensor.shape != wanted:
            raise self.error(
                f"its {key} has the shape {list(tensor.shape)}, and this model, at rank {self.rank}, needs "
                f"{list(wanted)}. Check that the base and the recipe are those that it was trained with."
            )

    def _misfit(self, key: str) -> InputError:
        return self.error(f"its {key} fits no layer that gacc trains in this model. Check its base. Or: {_MERGE}")


class StartsFromAdapter(Protocol):
    def peft_start(self) -> PeftStart | None:
        """The adapter that a LoRA run starts from, if any."""


def of(task: object) -> PeftStart | None:
    return task.peft_start() if supports(task, StartsFromAdapter) else None


class _Places:
    """A model's modules and tensors, found by the names that an adapter has for them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = {**parameters, **dict(model.named_buffers(remove_duplicate=False))}
        names = {parameter: name for name, parameter in model.named_parameters()}
        self.first_names = {name: names[parameter] for name, parameter in parameters.items()}
        """Maps each name of a parameter to its first, which differs for a tied one."""
        self._by_ending = {_NESTING.sub("", name): name for name in (*self.modules, *self.tensors)}

    def _find(self, name: str, among: Mapping[str, object]) -> str | None:
        found = name if name in among else self._by_ending.get(_NESTING.sub("", name))
        return found if found in among else None

    def module(self, name: str) -> str | None:
        return self._find(name, self.modules)

    def tensor(self, name: str) -> str | None:
        return self._find(name, self.tensors)


def _ends_with_any(name: str, endings: Sequence[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)


def _are_equal(first: Stored | None, second: Stored | None) -> bool:
    return first is not None and second is not None and torch.equal(first.load(), second.load())


def _by_expert(up: Stored, count: int) -> Tensor:
    """From `peft`'s [outputs, rank x experts] to [experts, outputs, rank]."""
    return up.load().reshape(up.shape[0], -1, count).permute(2, 0, 1)
