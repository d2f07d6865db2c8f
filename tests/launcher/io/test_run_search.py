from gacc.launcher.io import run_search
from tests.run_folders import write_run


def test_nested_and_linked_runs_are_found_once_and_a_runs_own_parts_are_not_runs(tmp_path):
    top = tmp_path / "runs"
    names = ["a", "a/nested", "sweep/0", "logs", "../elsewhere/x", "a/slurm/1", "a/wandb/files", "a/checkpoints/x"]
    for name in names:
        write_run(top / name)
    for name, target in {"0-best": "sweep/0", "far": "../elsewhere", "sweep/up": "..", "gone": "nowhere"}.items():
        (top / name).symlink_to(target)
    assert run_search.find(top) == [top / name for name in ("far/x", "logs", "sweep/0", "a/nested", "a")]


def test_the_search_of_a_huge_tree_ends_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run_search, "MAX_FOLDERS", 5)
    (tmp_path / ("deep/" * 9)).mkdir(parents=True)
    runs = [write_run(tmp_path / f"run-{number}") for number in range(6)]
    assert run_search.find(tmp_path) == runs[::-1] and "Runs may be missing" in caplog.text
