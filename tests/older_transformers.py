"""Exports, loaded in `transformers` 4.57 and in the installed version.

    pip install --target /tmp/older 'transformers==4.57.*'
    python -m tests.older_transformers /tmp/older

Tiny models that are spelt as on the hub are trained whole and under LoRA, and exported. The status is 1 if the two
versions give other logits for any export, or if one finds a tensor missing or unexpected.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.cli import gacc_here
from tests.recipes import hub_models
from tests.recipes.samples import write_text

CASES = [("llama", "llama"), ("hf", "llama"), ("hf", "olmo2"), ("hf", "gemma3"), ("hf", "qwen3_moe")]
FORMS = {"whole": [], "merged": ["lora.rank=2", "lora.targets=[q_proj,v_proj,lm_head]"]}
TOLERANCE = 1e-4

LOGITS = """
import json, pathlib, sys, torch, transformers
transformers.logging.disable_progress_bar()
found = {}
for folder in sys.argv[2:]:
    kind = json.loads(pathlib.Path(folder, "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    found[folder] = model(input_ids=torch.arange(48)[None] % 18 + 6).logits.tolist()
pathlib.Path(sys.argv[1]).write_text(json.dumps([transformers.__version__, found]))
"""


def exported(folder, recipe, kind, keys):
    source = hub_models.write(folder / "model", kind)
    keys = [f"recipe={recipe}", f"model.pretrained={source}", f"data.path={write_text(folder / 'a.txt')}", *keys]
    keys += ["data.seq_len=16", "batch.size=4", "train.steps=3", "optimizer.lr=0.01", "schedule=constant"]
    keys += ["schedule.warmup_steps=0", "device=cpu", f"data.cache_dir={folder / 'cache'}", f"run.dir={folder / 'run'}"]
    for command in ("train", *keys), ("export", folder / "run", folder / "out"):
        done = gacc_here(*command)
        assert done.status == 0, done.err
    return str(folder / "out")


def logits_of(exports, result, packages=None):
    """The version of `transformers` and each export's logits, from a new Python that looks in `packages` first."""
    environment = os.environ | ({"PYTHONPATH": str(packages)} if packages else {})
    subprocess.run([sys.executable, "-c", LOGITS, result, *exports], env=environment, check=True)
    version, found = json.loads(result.read_text())
    return version, [torch.tensor(found[folder]) for folder in exports]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.older_transformers", description=__doc__.partition("\n")[0])
    parser.add_argument("packages", type=Path, help="the folder that the older transformers is installed in")
    packages = parser.parse_args().packages.resolve()
    cases = [(recipe, kind, form) for recipe, kind in CASES for form in FORMS]
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        exports = [exported(top / f"{recipe}-{kind}-{form}", recipe, kind, FORMS[form]) for recipe, kind, form in cases]
        older, theirs = logits_of(exports, top / "older.json", packages)
        newer, ours = logits_of(exports, top / "newer.json")
    if older == newer:
        parser.error(f"{packages} does not hold another version of transformers than {newer}.")
    print(f"transformers {older} against {newer}\nrecipe\ttype\texport\tlargest logit\tlargest difference")
    differences = [(old - new).abs().max().item() for old, new in zip(theirs, ours, strict=True)]
    for case, logits, difference in zip(cases, ours, differences, strict=True):
        print(*case, f"{logits.abs().max():.1f}", f"{difference:.1e}", sep="\t")
    return int(not all(difference <= TOLERANCE for difference in differences))


if __name__ == "__main__":
    sys.exit(main())
