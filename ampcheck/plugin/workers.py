"""Under pytest-xdist, keeps a case's checks on one worker: they share their runs."""

from typing import Any

import pytest
from xdist.scheduler import LoadGroupScheduling

from ampcheck.plugin.ids import TestId


class CaseScheduling(LoadGroupScheduling):
    def _split_scope(self, nodeid: str) -> str:
        if TestId.parse(nodeid).is_whole:
            return nodeid.rpartition("::")[0]
        return super()._split_scope(nodeid)


class Scheduling:
    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> CaseScheduling | None:
        # loadscope and loadfile already keep a case together.
        splits_cases = config.getoption("dist") in ("load", "loadgroup", "worksteal")
        return CaseScheduling(config, log) if splits_cases else None
