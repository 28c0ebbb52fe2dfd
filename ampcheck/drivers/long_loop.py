"""Takes a model module through the `total_steps` of its real run."""

from collections.abc import Callable
from types import SimpleNamespace

from torch import Tensor

from ampcheck.cases.settings import Settings
from ampcheck.drivers.base import OnStep
from ampcheck.run.batches import copy_of_object, cycled, map_batch
from ampcheck.run.late.passes import LongPass
from ampcheck.run.late.surveyor import Surveyor
from ampcheck.run.record import Run
from ampcheck.run.trainer import Trainer


def go_through(
    long_pass: LongPass, build: Callable[[], Trainer], settings: Settings, on_step: OnStep
) -> Run:
    """Returns the pass's record. Call it on the open device, with the pass installed."""
    try:
        _loop(long_pass, build(), settings, on_step)
    except Exception as error:
        return long_pass.finish(error)
    return long_pass.finish(has_ended=not long_pass.is_done)


def _loop(long_pass: LongPass, trainer: Trainer, settings: Settings, on_step: OnStep) -> None:
    case, ends = trainer.case, list[None]()
    batches = cycled(case, lambda: ends.append(None))
    made = SimpleNamespace(optimizer=trainer.optimizer)  # It may hold an average too.
    long_pass.begin(trainer.model, [made, *vars(case).values()])
    for step in range(settings.total_steps or 0):
        on_step(step)
        if isinstance(long_pass, Surveyor):
            long_pass.total_steps = settings.total_steps
            # A model that has memorised a few batches is no model of the real run.
            long_pass.may_train = not ends or step < settings.steps
        long_pass.start_step()
        if long_pass.is_done:
            return
        if long_pass.skipper.is_on and ends and case.train_step is None:
            long_pass.note_batch(None)
            for optimizer in long_pass.skipper.active:
                optimizer.step()
            trainer.step_schedulers()  # Nothing else of the textbook step has any state.
            long_pass.end_step()
        else:
            batch = map_batch(Tensor.clone, next(batches), other=copy_of_object)
            if ends and not case.trains:
                return
            long_pass.note_batch(batch)
            long_pass.end_step(trainer.step(batch))
        if long_pass.is_done:
            return
