import json
import logging
import math
import resource
import subprocess
import sys

import pytest

from gacc.launcher.report.jsonl import JsonLines, rewind
from gacc.launcher.report.records import Outcome, Plan
from gacc.launcher.report.session import reporting

log = logging.getLogger("gacc.test")
ROW = {"kind": "train", "attempt": 1, "step": 1, "loss": 2.5, "grad_norm": 1.0, "lr": 1e-3}
ROW |= {"loss_scale": 1.0, "skipped": False, "samples": 8, "terms": 8, "seconds": 0.1}


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_rows_reach_the_file_at_once_with_non_finite_values_as_null(tmp_path):
    with reporting(tmp_path, rank=0, every=100) as logger:
        logger.open(Plan(tmp_path, 3, 0, {}))
        logger.write(ROW)
        assert rows(tmp_path) == [ROW]
        logger.write(ROW | {"loss": math.nan, "grad_norm": math.inf, "skipped": True})
        assert rows(tmp_path)[1] == ROW | {"loss": None, "grad_norm": None, "skipped": True}


@pytest.mark.parametrize(("attempt", "evaluated", "kept"), [(0, 0, 0), (1, 0, 1), (1, 1, 2), (2, 1, 3)])
def test_rewinding_keeps_the_rows_up_to_a_checkpoint(tmp_path, attempt, evaluated, kept):
    written = [ROW, {"kind": "eval", "attempt": 1, "step": 1}, ROW | {"attempt": 2, "step": 2}]
    with reporting(tmp_path, rank=0, every=1) as logger:
        logger.open(Plan(tmp_path, 3, 0, {}))
        for row in written:
            logger.write(row)
    rewind(tmp_path, attempt, evaluated)
    assert rows(tmp_path) == written[:kept]


def test_messages_go_once_to_the_display_and_to_the_log(tmp_path, capsys, caplog):
    with reporting(tmp_path, rank=0, every=1):
        log.debug("hidden")
        log.info("back end: %s", "torch")
        log.warning("too many groups")
    assert capsys.readouterr().out == "back end: torch\nwarning: too many groups\n"
    assert "WARNING too many groups" in (tmp_path / "logs/rank-0.log").read_text()
    assert not caplog.records


def test_other_ranks_write_only_their_log(tmp_path, capsys):
    with reporting(tmp_path, rank=1, every=1) as logger:
        logger.open(Plan(tmp_path, 1, 0, {"a": "b"}))
        logger.write(ROW)
        log.warning("careful")
        logger.close(Outcome(1))
    assert capsys.readouterr() == ("", "")
    assert [path.name for path in tmp_path.rglob("*.*")] == ["rank-1.log"]


def test_a_failed_run_has_no_summary_and_leaves_logging_as_it_was(tmp_path, capsys):
    root = logging.getLogger("gacc")
    before = (list(root.handlers), root.level, root.propagate)
    with pytest.raises(KeyError), reporting(tmp_path, rank=0, every=1) as logger:
        logger.open(Plan(tmp_path, 3, 0, {}))
        raise KeyError
    assert "Finished" not in capsys.readouterr().out
    assert (root.handlers, root.level, root.propagate) == before


def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    script = f"""
import sys
from pathlib import Path
from gacc.launcher.report.jsonl import rewind
from gacc.launcher.report.records import Outcome, Plan
from gacc.launcher.report.session import reporting
sys.stdin.read()
with reporting(Path(), 0, 1) as logger:
    logger.open(Plan(Path(), 1, 0, {{}}))
    logger.write({ROW})
    logger.close(Outcome(1))
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=pipe, stdout=pipe) as process:
        process.stdout.close()
        process.stdin.close()
        assert process.wait() == 0
    assert rows(tmp_path) == [ROW]


def test_rows_wait_while_the_disk_is_full(tmp_path, caplog):
    path, rows = tmp_path / "metrics.jsonl", [{"step": step} for step in range(5)]
    logger = JsonLines(path)
    logger.open(None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (17, limits[1]))  # In the middle of the second row.
    try:
        for row in rows[:4]:
            logger.write(row)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logger.write(rows[4])
    logger.close(None)
    assert list(map(json.loads, path.read_text().splitlines())) == rows
    assert caplog.text.count("cannot be written") == 1
