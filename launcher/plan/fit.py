"""The answer of `gacc plan --fit`: the fastest layout that fits with its plan, or else what would fit."""

from collections.abc import Set
from dataclasses import replace

from gacc.launcher.config import checks, savings, unset
from gacc.launcher.config.schema import Config
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.planner import Planner
from gacc.launcher.plan.predict import assemble
from gacc.launcher.plan.records import Fit
from gacc.launcher.plan.remedies import Shortfall
from gacc.launcher.plan.search import Search


def fit(config: Config, hardware: Hardware, read_data: bool = False, given: Set[str] = frozenset()) -> Fit:
    """`given` holds the keys on the command line."""
    checks.check_ranks(config, hardware.ranks, given)
    planner = Planner(config, hardware, read_data)
    setting = Search(planner, config, hardware, unset.pinned(config)).fastest()
    if setting is not None:
        return Fit(True, sorted(savings.overrides(setting)), assemble(planner, config.override(setting), hardware), [])
    shortfall = Shortfall(planner, config, hardware)
    setting = shortfall.thriftiest()
    plan = replace(assemble(planner, config.override(setting), hardware), advice=[])
    return Fit(False, sorted(savings.overrides(setting)), plan, list(shortfall.remedies(setting)))
