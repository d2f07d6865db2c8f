"""Installs gacc as a user does, at one end of its declared ranges, and uses it: `python -m tests.installs END`.

At `newest` pip chooses every version. At `lowest` it is held to the lower bounds in pyproject.toml, torch's among them.
The new venv takes 6 GB. It is temporary, unless `--keep FOLDER` asks for it to stay, with pytest added.
This file needs only the standard library.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from tests.recipes.hub import fake_hub

REPO = Path(__file__).parents[1]
PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
EXTRAS = ("hf", "data", "tensorboard", "wandb")
TEST_TOOLS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
STEPS = 3
TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"

COMPRESS = """
import fsspec
with fsspec.open("text.txt.zst", "w", compression="zstd") as file:
    file.write(open("chats.jsonl").read())
"""
WRITE_DATA = """
import json, datasets, pyarrow.parquet
rows = [{"text": str(json.loads(line)["messages"])} for line in open("chats.jsonl")]
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
datasets.Dataset.from_list(rows).save_to_disk("saved_rows")
"""
LOAD_EXPORT = """
import sys, transformers
model, report = getattr(transformers, sys.argv[1]).from_pretrained(sys.argv[2], output_loading_info=True)
assert not any(report.values()), report
inputs = transformers.AutoTokenizer.from_pretrained(sys.argv[2])("The capital of Peru", return_tensors="pt")
assert model(inputs.input_ids).logits.isfinite().all()
"""
READ_EVENTS = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
print(*(event.step for event in EventAccumulator(sys.argv[1]).Reload().Scalars("train/loss")))
"""


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


def lowest(requirements):
    """Each requirement held to its lower bound. Its marker stays."""
    return [re.sub(r">=([^,]+),<[^;]+", r"==\1", requirement) for requirement in requirements]


def newest(requirements):
    """Nothing is held, so pip takes the newest release that gacc allows."""
    return []


class User:
    """Someone with a new venv and an empty folder, whose Python sees nothing of the checkout."""

    def __init__(self, home, venv):
        self.home = home
        self.folder = home
        self.bin = venv / "bin"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "WANDB_"))}
        self.env |= {"GACC_CACHE": str(home / "cache"), "HF_HOME": str(home / "hf"), "OMP_NUM_THREADS": "1"}
        self.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": str(home / "wandb")}
        self.run(sys.executable, "-m", "venv", "--clear", venv)

    def enter(self, name):
        self.folder = self.home / name
        self.folder.mkdir()

    def run(self, *command, **variables):
        words = [str(word) for word in command]
        started = time.monotonic()
        done = subprocess.run(words, cwd=self.folder, env=self.env | variables, capture_output=True, text=True)
        shown = " ".join(" ".join(words).replace(f"{self.bin}/", "").split())
        print(f"{time.monotonic() - started:4.0f} s  {shown[:110]}", flush=True)
        assert done.returncode == 0, f"{shown} ended with status {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def python(self, *arguments):
        return self.run(self.bin / "python", *arguments)

    def pip(self, *arguments):
        return self.run(self.bin / "pip", *arguments)

    def install(self, *requirements):
        """Python compiles what it imports, which is a small part of what pip would compile."""
        self.pip("install", "--no-compile", *requirements)

    def versions(self, requirements):
        installed = {each["name"]: each["version"] for each in json.loads(self.pip("list", "--format=json"))}
        installed = {re.sub(r"[_.]", "-", name.lower()): version for name, version in installed.items()}
        names = [name_of(requirement).replace(".", "-") for requirement in requirements]
        return {name: installed[name] for name in names if name in installed}

    def train(self, name, *overrides, **variables):
        short = f"train.steps={STEPS}", "schedule.warmup_steps=1", "batch.size=4", "log.every=1", "device=cpu"
        self.run(self.bin / "gacc", "train", *overrides, *short, f"run.dir=runs/{name}", **variables)
        rows = map(json.loads, (self.folder / "runs" / name / "metrics.jsonl").read_text().splitlines())
        losses = [row["loss"] for row in rows if row["kind"] == "train"]
        assert len(losses) == STEPS, losses
        assert all(0 < loss < math.inf for loss in losses), losses

    def export(self, name):
        self.run(self.bin / "gacc", "export", f"runs/{name}", name)
        files = {path.name for path in (self.folder / name).iterdir()}
        assert {"config.json", "model.safetensors", "tokenizer.json"} <= files, files


def commit_source(user):
    """A git repository with the checkout's files as they are now, committed or not."""
    source = user.home / "source"
    for name in ("launcher", "conf", "ops", "recipes"):
        shutil.copytree(REPO / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPO / name, source)
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        user.run(*git, *step)
    return source


def use_recipes(user):
    """Trains and exports bert, llama and sft. The last starts from llama's export, fetched from a hub on loopback."""
    user.python(REPO / "examples/chats/write_chats.py")
    (user.folder / "template.jinja").write_text(TEMPLATE)
    user.train("bert", "+recipe=bert", "launch.nproc=2")
    user.export("bert")
    user.python("-c", COMPRESS)
    user.train("llama", "+recipe=llama", "data.path=text.txt.zst", "data.tokenizer=null", "data.seq_len=128")
    user.export("llama")
    files = {path.name: path.read_bytes() for path in (user.folder / "llama").iterdir() if path.is_file()}
    name = f"some/{user.folder.name}"
    chats = "data.path=chats.jsonl", "data.chat_template=template.jinja", "data.seq_len=128"
    with fake_hub.serving(files) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        user.train("sft", "+recipe=sft", f"model.pretrained={name}", *chats, "lora.rank=4", HF_ENDPOINT=address)
    user.export("sft")
    assert "runs/llama" in user.run(user.bin / "gacc", "runs")


def use_extras(user):
    """Goes on in the folder of `use_recipes`."""
    user.python("-c", WRITE_DATA)
    trackers = "log.tensorboard=true", "log.wandb=test"
    user.train("hf", "+recipe=hf", "model.pretrained=sft", "data.path=rows.parquet", "data.seq_len=16", *trackers)
    user.export("hf")
    user.python("-c", LOAD_EXPORT, "AutoModelForCausalLM", "hf")
    assert "text" in json.loads(user.run(user.bin / "gacc", "generate", "runs/hf", "--prompt=Peru", "--json"))
    user.train("masked", "+recipe=hf", "model.pretrained=bert", "data.path=hf:saved_rows", "data.seq_len=16")
    steps = user.python("-c", READ_EVENTS, "runs/hf/tensorboard").split()
    assert steps == [str(step + 1) for step in range(STEPS)], steps
    [record] = (user.folder / "runs/hf").glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in record.read_bytes()


def check(user, hold):
    """`hold` gives what pip is asked for beside gacc, from gacc's own requirements."""
    required = PROJECT["dependencies"]
    optional = [requirement for extra in EXTRAS for requirement in PROJECT["optional-dependencies"][extra]]
    source = commit_source(user)
    user.pip("wheel", "--no-deps", "--wheel-dir", user.home, source)
    [wheel] = user.home.glob("gacc-*.whl")

    for form, requirement in ("wheel", wheel), ("git", f"git+{source.as_uri()}"):
        user.enter(form)
        user.pip("uninstall", "--yes", "gacc")
        user.install(requirement, *hold(required))
        assert not user.versions(optional), "an extra was installed unasked"
        use_recipes(user)
    print("Required:", user.versions(required))

    # The extras need later releases of some required packages, which pip now chooses.
    user.install(f"{wheel}[{','.join(EXTRAS)}]", *hold(optional))
    user.pip("check")
    use_extras(user)
    print("Optional:", user.versions(optional))


def add_test_tools(user, hold):
    """It asks for torch and Triton again, so that the tests cannot run on a later release that an extra brought."""
    tools = [each for each in PROJECT["optional-dependencies"]["dev"] if name_of(each) in TEST_TOOLS]
    tested = [each for each in PROJECT["dependencies"] if name_of(each) in ("torch", "triton")]
    user.install(*tools, *hold(tested))
    print("Tested:", user.versions(tested))


def venv_folder(text):
    """The folder will be emptied, so it must be new, empty or a venv."""
    folder = Path(text).absolute()
    if folder.exists() and not (folder / "pyvenv.cfg").exists() and any(folder.iterdir()):
        raise argparse.ArgumentTypeError(f"{folder} holds files and is not a venv")
    return folder


def main():
    ends = {"newest": newest, "lowest": lowest}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("end", choices=ends)
    parser.add_argument("--keep", metavar="FOLDER", type=venv_folder, help="where the venv is made and left")
    arguments = parser.parse_args()
    hold = ends[arguments.end]
    with tempfile.TemporaryDirectory(prefix="gacc-install-") as folder:
        home = Path(folder)
        user = User(home, arguments.keep or home / "venv")
        check(user, hold)
        if arguments.keep:
            add_test_tools(user, hold)
    print(f"The {arguments.end} versions work.")


if __name__ == "__main__":
    main()
