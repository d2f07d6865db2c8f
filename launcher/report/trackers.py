"""TensorBoard and Weights & Biases. Both get the numbers of `metrics.jsonl`, as `train/NAME` and `eval/NAME`."""

import math
import os
import re
import uuid
from typing import Any

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import write_atomically
from gacc.launcher.report.records import Outcome, Plan, Row


def _scalars(row: Row) -> dict[str, float]:
    return {
        f"{row['kind']}/{name}": value
        for name, value in row.items()
        if name not in ("attempt", "step") and isinstance(value, int | float) and math.isfinite(value)
    }


def _folder_name(name: str) -> str:
    """`name` as one folder's, in at most 255 bytes."""
    safe = re.sub(r"^\.|[/\\:\x00-\x1f]", "_", name)
    return safe.encode()[:255].decode(errors="ignore")


class TensorBoard:
    _writer: Any = None

    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def open(self, plan: Plan) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = plan.folder / "tensorboard"
        if self._name is not None:  # TensorBoard names a run after the folder of its events.
            folder /= _folder_name(self._name)
        # Hides what an earlier start of the run logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=plan.first_step + 1)

    def write(self, row: Row) -> None:
        for name, value in _scalars(row).items():
            self._writer.add_scalar(name, value, row["step"])

    def close(self, outcome: Outcome | None) -> None:
        if self._writer is not None:
            self._writer.close()


class WeightsAndBiases:
    _run: Any = None

    def __init__(self, project: str, config: dict[str, Any], name: str | None = None) -> None:
        self._project = project
        self._config = config
        self._name = name

    def open(self, plan: Plan) -> None:
        import wandb

        id_file = plan.folder / "wandb-id"
        kept = id_file.read_text() if id_file.exists() else None
        run_id = os.environ.get("WANDB_RUN_ID") or kept or uuid.uuid4().hex[:12]
        # An argument would override its variable, so each is only a default. A run that goes on keeps its name.
        default_name = None if run_id == kept else plan.folder.name
        name = self._name or os.environ.get("WANDB_NAME") or default_name
        says_how_to_resume = any(map(os.environ.get, ("WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")))
        try:
            self._run = wandb.init(
                project=self._project,
                id=run_id,
                name=name,
                resume=None if says_how_to_resume else "allow",
                dir=os.environ.get("WANDB_DIR") or plan.folder,
            )
        except wandb.Error as error:
            raise InputError(f"log.wandb={self._project}: {error} Log in, or set WANDB_MODE=offline.") from None
        write_atomically(id_file, run_id)
        self._run.config.update(self._config, allow_val_change=True)
        # wandb's own step counter cannot go back, which a resume needs.
        self._run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        self._run.log({"step": row["step"], **_scalars(row)})

    def close(self, outcome: Outcome | None) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(outcome is None))
