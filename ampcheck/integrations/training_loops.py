"""Lightning's and transformers' trainers: makes them validate, save and end the epoch now.

Both may do so only every N steps, which a trial would never reach.
"""

import sys
from datetime import timedelta
from math import inf
from traceback import walk_stack
from typing import Any

_TRANSFORMERS = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def end_the_epoch() -> bool:
    """Call it from inside an update. Returns False if no such trainer is making that update."""
    if trainer := _running_trainer(_TRANSFORMERS):
        _end_in_transformers(trainer)
    elif trainer := _running_trainer(*_LIGHTNING):
        _end_in_lightning(trainer)
    return trainer is not None


def is_last_update() -> bool:
    """Whether such a trainer is making its last update, after which its callbacks may upload."""
    if trainer := _running_trainer(_TRANSFORMERS):
        return bool(trainer.state.global_step + 1 >= trainer.state.max_steps)
    if trainer := _running_trainer(*_LIGHTNING):
        return bool(0 < trainer.estimated_stepping_batches <= trainer.global_step + 1)
    return False


def planned_steps() -> int | None:
    """Returns the number of updates that a running trainer will make, if it knows."""
    steps = 0.0
    if trainer := _running_trainer(_TRANSFORMERS):
        steps = trainer.state.max_steps - trainer.state.global_step
    elif trainer := _running_trainer(*_LIGHTNING):
        steps = trainer.estimated_stepping_batches - trainer.global_step
    return int(steps) if 0 < steps < inf else None


def _running_trainer(*modules: str) -> Any:
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in modules:
            trainer = frame.f_locals.get("self")
            if isinstance(trainer, frame.f_globals["Trainer"]):
                return trainer
    return None


def _end_in_transformers(trainer: Any) -> None:
    """What is done once an epoch follows from `should_epoch_stop`."""
    arguments, control = trainer.args, trainer.control
    control.should_log |= arguments.logging_strategy == "steps"
    control.should_evaluate |= arguments.eval_strategy == "steps"
    control.should_save |= arguments.save_strategy == "steps"
    control.should_epoch_stop = True


def _end_in_lightning(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
    trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
    # Lightning has no public way to change these once it is running.
    vars(trainer)["_val_check_time_interval"] = None
    for callback in trainer.checkpoint_callbacks:
        checkpoint: dict[str, Any] = vars(callback)
        for name in "_every_n_train_steps", "_every_n_epochs":
            checkpoint[name] = min(checkpoint.get(name) or 0, 1)
        if checkpoint.get("_train_time_interval"):
            checkpoint["_train_time_interval"] = timedelta(0)
