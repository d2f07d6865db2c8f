"""A `Trainer` of `transformers`, which owns its loop, made to run one update at a time."""

import queue
import threading
from typing import Any

UPDATE_TIMEOUT_S = 600


class GatedTrainer:
    """`loop` trains on one thread, and waits after each update until another thread calls this object."""

    def __init__(self, trainer: Any) -> None:
        """The trainer must log every update."""
        import transformers

        may_update = threading.Semaphore(0)
        losses: queue.Queue[float] = queue.Queue()

        class Gate(transformers.TrainerCallback):
            def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
                losses.put(float(logs["loss"]))
                may_update.acquire()

        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Gate())
        self._trainer = trainer
        self._may_update = may_update
        self._losses = losses

    def loop(self) -> None:
        self._may_update.acquire()
        self._trainer.train()

    def __call__(self) -> float:
        self._may_update.release()
        return self._losses.get(timeout=UPDATE_TIMEOUT_S)
