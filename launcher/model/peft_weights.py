"""Giving a model the values of the adapter that its run starts from."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from gacc.launcher.model import token_rows
from gacc.launcher.model.first_weights import FirstWeights, Initialise, Start, WeightSource
from gacc.launcher.model.peft_start import Computed, Fit, PeftStart, Stored


def replace_in_base(model: nn.Module, start: PeftStart) -> None:
    """Unties what the adapter unties, and copies its whole tensors into those that are not on the meta device."""
    start.untie(model)
    _copy_into_built(model, start.fit(model).whole)


def fill_adapters(model: nn.Module, fit: Fit) -> None:
    """Copies the values into those of the adapters and token rows that are not on the meta device."""
    _copy_into_built(model, fit.factors | _row_changes(model, fit, None))


def initialiser(model: nn.Module, start: PeftStart, beneath: Initialise) -> Initialise:
    """The first values of a meta model: the adapter's, and where it has none, those from `beneath`."""
    fit = start.fit(model)
    given: dict[str, WeightSource] = fit.factors | fit.whole

    def initialise(name: str, shape: tuple[int, ...]) -> Start:
        return given[name] if name in given else beneath(start.was_tied_to.get(name, name), shape)

    given |= _row_changes(model, fit, FirstWeights(initialise, model, 0))
    return initialise


@torch.no_grad()
def _copy_into_built(model: nn.Module, sources: dict[str, WeightSource] | dict[str, Stored]) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in sources and not tensor.is_meta:
            values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            sources[name].fill(name, 0, values)
            tensor.copy_(values.view(tensor.shape))


def _row_changes(model: nn.Module, fit: Fit, meta_tables: WeightSource | None) -> dict[str, WeightSource]:
    """The token rows, which gacc holds as changes to the table's own. Those of meta tables need `meta_tables`."""
    layers = token_rows.layers(model)
    sources: dict[str, WeightSource] = {}
    for table, (ids, stored) in fit.rows.items():
        name = table.rpartition(".")[0]
        if name not in layers:
            continue
        weight = layers[name].frozen_weight
        base = meta_tables if weight.is_meta else Computed(weight.detach)
        if base is not None:
            all_ids = layers[name].token_ids.tolist()
            sources[f"{name}.{token_rows.NAME}"] = Computed(partial(_changes, base, table, all_ids, ids, stored))
    return sources


def _changes(base: WeightSource, table: str, all_ids: list[int], ids: Sequence[int], stored: Stored) -> Tensor:
    """A row for each of `all_ids`. Those that are not among the adapter's `ids` are zero."""
    trained = stored.load().float()
    width = trained.shape[1]
    changes = torch.zeros(len(all_ids), width, device="cpu")
    before = torch.empty(width, device="cpu")
    places = {id: place for place, id in enumerate(all_ids)}
    for id, row in zip(ids, trained, strict=True):
        base.fill(table, id * width, before)
        changes[places[id]] = row - before
    return changes
