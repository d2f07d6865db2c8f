"""Which stored tensors fill which parameters, for gacc's own models and those of `transformers` alike."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gacc.launcher.errors import InputError
from gacc.recipes.hub.source import Pretrained

log = logging.getLogger(__name__)

_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)+|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""What DDP, `torch.compile`, FSDP and activation checkpointing put into the names in a `state_dict()`."""
_MAX_LISTED = 5


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


@torch.no_grad()
def grow(tensor: Tensor, stored: int) -> None:
    """Starts the rows of added tokens at the mean of the `stored` ones, so that none begins as a likely token."""
    tensor[stored:] = tensor[:stored].mean(0)


def with_mean_rows(table: Tensor, rows: int) -> Tensor:
    """A copy of `table` that has `rows` rows. The added ones are the mean of the others."""
    added = table.mean(0).expand(rows - len(table), *table.shape[1:])
    return torch.cat([table, added])


@dataclass
class LoadReport:
    """How a model's parameters and the stored tensors differ. Each is known by its name in `transformers`."""

    missing: list[str] = field(default_factory=list)
    misshapen: list[tuple[str, Sequence[int], Sequence[int]]] = field(default_factory=list)
    """Tensors of the wrong shape, each as its name, its stored shape and the model's."""
    unused: list[str] = field(default_factory=list)
    """Stored tensors that the model has no place for, apart from other tasks' heads."""

    def enforce(self, source: Pretrained, head: Collection[str], shapes_of: Callable[[Pretrained], object]) -> None:
        """Refuses weights that do not fill the model. Only a whole layer among those in `head` may start anew.

        `shapes_of` gives the tensors that a config calls for, by which an override is found to be the cause.
        """
        stored_layers = {_layer_of(name) for name in head if name not in self.missing}
        lacking = [name for name in self.missing if name not in head or _layer_of(name) in stored_layers]
        if source.overrides and (self.misshapen or lacking or self.unused):
            self._refuse_overrides(source, source.reshaping_overrides(shapes_of), lacking)
        if self.misshapen:
            name, stored, wanted = self._most_telling()
            raise source.error(
                f"{name} has the shape {tuple(stored)}, and its config.json calls for {tuple(wanted)}. Restore the "
                "config.json that the weights were saved with; gacc itself grows the vocabulary for added tokens."
            )
        if lacking:
            unused = f", and have {_listed(self.unused)}, which it does not" if self.unused else ""
            raise source.error(
                f"its weights lack {_listed(lacking)}, which its config.json calls for{unused}. Save the whole model "
                "with `save_pretrained`, after merging any adapter."
            )
        if self.missing:
            log.warning(
                "model.pretrained=%s has no weights for %s, which start anew.", source.name, _listed(self.missing)
            )
        if self.unused:
            log.warning(
                "model.pretrained=%s holds %s, which this model has no place for. An export has them untrained.",
                source.name,
                _listed(self.unused),
            )

    def _most_telling(self) -> tuple[str, Sequence[int], Sequence[int]]:
        """A matrix tells more about the mistake than a vector does."""
        return min(self.misshapen, key=lambda each: (-len(each[1]), each[0]))

    def _refuse_overrides(self, source: Pretrained, overrides: str, lacking: Collection[str]) -> None:
        if not overrides:
            return
        if self.misshapen:
            name, stored, wanted = self._most_telling()
            problem = f"{name} is stored as {tuple(stored)}, and would be {tuple(wanted)}"
        elif lacking:
            problem = f"they lack {_listed(lacking)}"
        else:
            problem = f"the model would have no place for {_listed(self.unused)}"
        raise _disagreement(source, overrides, problem)


def refuse_tying(source: Pretrained) -> None:
    """Refuses an override that ties the head, for weights whose head differs from their embedding."""
    for override in source.overrides:
        if override.path[-1] == "tie_word_embeddings" and override.value:
            raise _disagreement(source, str(override), "their head differs from their embedding")


def _disagreement(source: Pretrained, overrides: str, problem: str) -> InputError:
    return InputError(
        f"{overrides} disagrees with the weights of model.pretrained={source.name}: {problem}. "
        "Leave it out, or train that architecture from random weights with model.init=random."
    )


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _listed(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        listed += f" and {len(names) - _MAX_LISTED:,} more"
    return listed
