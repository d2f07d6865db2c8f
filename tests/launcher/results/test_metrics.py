import json

import pytest

from gacc.launcher.results import metrics
from tests.run_folders import eval_row, train_rows


@pytest.mark.parametrize("form", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").replace(" ", "")])
def test_skimming_keeps_every_eval_row_and_the_last_train_row_and_sees_garbage(tmp_path, monkeypatch, form):
    monkeypatch.setattr(metrics, "_BLOCK", 500)
    rows = [x for row in train_rows(range(200)) for x in [row, *[eval_row(row["step"])] * (row["step"] % 8 == 0)]]
    lines = [json.dumps(row) + "\n" for row in rows]
    (path := tmp_path / "metrics.jsonl").write_text(form("".join([*lines[:99], "\0\0\n", *lines[99:]])))
    assert list(metrics.MetricsReader(path).rows()) == rows
    skimmed = list((reader := metrics.MetricsReader(path)).rows(skim=True))
    assert [row for row in skimmed if row["kind"] == "eval"] == [row for row in rows if row["kind"] == "eval"]
    assert [row for row in skimmed if row["kind"] == "train"][-1]["step"] == 200
    assert (reader.bad_lines, reader.is_torn) == (1, False)
