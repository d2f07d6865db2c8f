"""Training mode and eval mode: which one each module trains in, and switching for a while.

`from_pretrained` returns a model in eval mode, which turns dropout off. That is undone here, and every other mode
stays as the task's `model()` left it:

- A model that is in eval mode as a whole is put in training mode.
- So is a loaded part in eval mode, if it has trainable parameters and its parent is not a loaded model too.
- A loaded part keeps its mode if it is frozen, or if it is a teacher: one that the loss runs and gives no gradient.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator

from torch import nn

from gacc.launcher.model import batch_norm, dropout

log = logging.getLogger(__name__)

_HOW_TO_CHOOSE = "To choose the modes yourself, call its train() in model(), and then eval() on any of its parts."


def is_loaded(module: nn.Module) -> bool:
    """Whether a module is of a class that `from_pretrained` loads, such as a `transformers` model."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):  # Their method of that name only takes a matrix.
        return False
    return hasattr(type(module), "from_pretrained")


def is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def possible_teachers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the loaded parts in eval mode that are not frozen. Only the loss can tell whether they train."""
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    found = {}
    for name, part in model.named_modules():
        if part is model or part.training or not is_loaded(part) or is_frozen(part):
            continue
        is_all_that_trains = trainable <= set(part.parameters())
        if not is_all_that_trains and not _shares_config(part, _parent(model, name)):
            found[name] = part
    return found


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _shares_config(part: nn.Module, parent: nn.Module) -> bool:
    """Whether a part is the body of a loaded model, such as `model.bert`, and so was not loaded by itself."""
    config = vars(part).get("config")
    return is_loaded(parent) and config is not None and config is vars(parent).get("config")


def set_training_modes(model: nn.Module, teachers: Collection[nn.Module] = ()) -> None:
    """Gives each module of a task's new model the mode that it trains in."""
    kept: set[nn.Module] = set()
    for part in model.modules():
        if part is not model and is_loaded(part) and (part in teachers or is_frozen(part)):
            kept.update(part.modules())

    if not model.training:
        if not is_loaded(model):
            log.warning("The task's model() called eval() on the whole model. gacc trains it in training mode.")
        _leave_eval_mode(model, "", kept)
        return
    for name, part in model.named_modules():
        if part.training or not is_loaded(part) or part in kept:
            continue
        parent = _parent(model, name)
        if not parent.training:  # The task has put something larger in eval mode.
            continue
        if is_loaded(parent):  # Loading leaves the parent in eval mode too, so the task has set these modes.
            log.warning("%s is in eval mode, so it trains with no dropout. Call its train() to turn that on.", name)
        else:
            _leave_eval_mode(part, name, kept)


def _leave_eval_mode(part: nn.Module, name: str, kept: Collection[nn.Module]) -> None:
    """Puts `part` in training mode, except for the modules in `kept`.

    An `eval()` on a module that is in eval mode already leaves no trace. So this says what it does, and it warns of a
    frozen module, which is where a task is likely to have made that call.
    """
    for module in part.modules():
        if module not in kept:
            module.training = True
    if not is_loaded(part):
        return

    title = name or "The model"
    for inner_name, module in part.named_modules(prefix=name):
        if module is not part and _is_frozen_and_has_modes(module):
            mode = "training" if module.training else "eval"
            log.warning(
                "%s is in eval mode as a whole, so gacc cannot tell which mode its frozen part %s should have, and "
                "runs that in %s mode. %s",
                title,
                inner_name,
                mode,
                _HOW_TO_CHOOSE,
            )
            return
    log.info("%s is in eval mode, as from_pretrained leaves it, and trains in training mode. %s", title, _HOW_TO_CHOOSE)


def _is_frozen_and_has_modes(module: nn.Module) -> bool:
    """Whether a module has parameters, all frozen, and computes something else in training mode."""
    if not list(module.parameters()) or not is_frozen(module):
        return False
    return dropout.has_rates(module) or bool(batch_norm.layers(module))


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Puts each module back in its own mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode meanwhile."""
    with restoring(model):
        model.eval()
        yield
