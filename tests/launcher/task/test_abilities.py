"""A task is asked what it can do, and never whose class it is."""

import re
from pathlib import Path

from gacc.launcher.task.abilities import HasMetrics, Scores, Traits, supports, traits
from tests.toys import Awkward

ROOT = Path(__file__).parents[3]


def test_an_ability_needs_all_its_methods_and_may_be_declined():
    class Scoring(Awkward):
        metrics = "not a method"

        def predict(self, model, batch): ...

    class Declining(Scoring):
        def has_ability(self, ability):
            return ability is not Scores

    assert [supports(kind(), Scores) for kind in (Awkward, Scoring, Declining)] == [False, True, False]
    assert not supports(Scoring(), HasMetrics)


def test_only_a_bool_is_a_trait():
    class Mine:
        pads = True

        def perplexity(self): ...

    assert traits(Mine()) == Traits(pads=True)


def test_no_source_file_tells_gaccs_code_by_its_module():
    test = re.compile(r"""(__module__|getmodule).*["']gacc|["']gacc.*__module__|\bis_shipped\b""")
    files = [path for package in ("conf", "launcher", "ops", "recipes") for path in (ROOT / package).rglob("*.py")]
    assert len(files) > 100
    assert [str(path.relative_to(ROOT)) for path in files if test.search(path.read_text())] == []
