"""Training mode and eval mode: which one each module trains in, and switching for a while.

`from_pretrained` returns a model in eval mode, which turns dropout off. That is undone here, and every other mode
stays as the task's `model()` left it. The rule reads only the finished model:

- A model that is in eval mode as a whole is put in training mode.
- So is a loaded part in eval mode, if it has trainable parameters and its parent is not a loaded model too.
- A loaded part that is frozen, such as a teacher, keeps its mode.
"""

import contextlib
import logging
from collections.abc import Iterator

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


def set_training_modes(model: nn.Module) -> None:
    """Gives each module of a task's new model the mode that it trains in."""
    if not model.training:
        if not is_loaded(model):
            log.warning("The task's model() called eval() on the whole model. gacc trains it in training mode.")
        _leave_eval_mode(model, "")
        return
    for name, part in model.named_modules():
        if part.training or not is_loaded(part) or is_frozen(part):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        if not parent.training:  # The task has put something larger in eval mode.
            continue
        if is_loaded(parent):  # Loading leaves the parent in eval mode too, so the task has set these modes.
            log.warning("%s is in eval mode, so it trains with no dropout. Call its train() to turn that on.", name)
        else:
            _leave_eval_mode(part, name)


def _leave_eval_mode(part: nn.Module, name: str) -> None:
    """Puts `part` in training mode, except for the frozen loaded models inside it.

    An `eval()` on a module that is in eval mode already leaves no trace. So this says what it does, and it warns of a
    frozen module, which is where a task is likely to have made that call.
    """
    teachers = [module for module in part.modules() if module is not part and is_loaded(module) and is_frozen(module)]
    kept = {module for teacher in teachers for module in teacher.modules()}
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
