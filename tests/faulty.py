"""Every faulty model of the tests, each with the check that must fail."""

import textwrap
from typing import NamedTuple

from checks import test_forward_faults, test_reported_faults, test_scaler_faults
from judge import test_rows
from numerics import test_observations


class Faulty(NamedTuple):
    changes: str
    check: str
    mode: str
    steps: int = 12


def _all():
    for name, (changes, check, _, mode) in test_forward_faults.FAULTS.items():
        yield name, Faulty(changes, check, mode)
    for name, (changes, check, _) in test_scaler_faults.FAULTS.items():
        yield name, Faulty(changes, check, "fp16")
    for name, (changes, (mode, check, _)) in test_reported_faults.CASES.items():
        yield name, Faulty(changes, check, mode)
    for name, (changes, (check, _, mode)) in test_observations.FAULTS.items():
        yield name, Faulty(test_observations.AFTER_EACH_STEP + changes, check, mode, steps=6)
    for row, (check, mode, changes) in test_rows.ROWS.items():
        yield " ".join(row), Faulty(changes, check, mode, steps=6)


FAULTY = {name: model._replace(changes=textwrap.dedent(model.changes)) for name, model in _all()}


def settings_of(model):
    return {"checks": model.check} | ({} if '"steps"' in model.changes else {"steps": model.steps})
