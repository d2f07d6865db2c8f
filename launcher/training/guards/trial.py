"""Running a task's code for a guard, in a way that the run does not notice.

The global generators need no restoring: the run seeds them before each thing that may draw.
"""

import contextlib
from collections.abc import Iterator

import torch

from gacc.launcher.assembly.job import Job
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.model import task_state
from gacc.launcher.model.modes import evaluating
from gacc.ops.torch_private import is_compiler_loaded

MOST_SAMPLES = 4


def size(job: Job, loader: BatchLoader) -> int:
    """The samples that a trial may take twice over: a few, and no more than fit in a micro-batch if that has two."""
    if job.config.accumulation.micro_tokens:  # The limit may leave room for no more.
        return 1
    micro_batch = loader.split(loader.batch_size)[0][0]
    return min(max(micro_batch // 2, 1), MOST_SAMPLES)


@contextlib.contextmanager
def running(job: Job) -> Iterator[None]:
    """Encloses a trial: in eval mode, with no gradients, and with the task's and the modules' state put back after."""
    job.state.engine.wait()  # An attribute may be a view of a weight, which must not be copied while it travels.
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(evaluating(job.root))
        if is_compiler_loaded():  # A trial's shapes are not worth a compilation, and would make the run's own dynamic.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(task_state.restoring(job.root.task, job.root.model, job.root.stage))
        yield
