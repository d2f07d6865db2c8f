"""A plan made in a process of its own, so that nothing the task's code does can stop a submission."""

from functools import partial

from gacc.launcher.cluster import aside
from gacc.launcher.config.schema import Config
from gacc.launcher.io.text import printable
from gacc.launcher.plan import render
from gacc.launcher.plan.hardware import Hardware


def summary(config: Config, hardware: Hardware) -> str:
    """The plan as text, or why there is none."""
    try:
        return aside.answer(partial(_plan, config, hardware))
    except aside.NoAnswer as why:
        return printable(f"gacc: no plan for this job: {why}")


def _plan(config: Config, hardware: Hardware) -> str:
    from gacc.launcher.plan.predict import predict

    return render.as_text(predict(config, hardware))
