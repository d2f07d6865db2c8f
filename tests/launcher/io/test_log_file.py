import resource
import sys

from gacc.launcher.io import log_file, run_files, streams


def test_it_has_plain_lines_from_before_the_folder_and_no_bar(tmp_path):
    with log_file.recording(), streams.watched():
        print("early", file=sys.stderr)
        log_file.begin(tmp_path, "gacc train")
        print("\x1b[1mbold\x1b[0m\x07", 1)
        for text in ("\n", "\r50%|##", "\x1b[A", "\n", "\n", "\r100%|####", "\r"):
            sys.stderr.write(text)
        print("last", end="")
    lines = (tmp_path / "logs/gacc.log").read_text().splitlines()
    assert lines[1:] == ["early", r"bold\x07 1", "", "last"]


def test_a_log_that_began_on_a_full_disk_is_still_the_runs_own(tmp_path):
    run_files.begin(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with log_file.recording():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            log_file.begin(tmp_path, "gacc train")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        log_file.add("step 1")
    log = tmp_path / "logs/gacc.log"
    assert log.read_text().endswith("step 1\n") and run_files.is_ours(tmp_path, log)
