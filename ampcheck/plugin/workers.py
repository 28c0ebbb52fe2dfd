"""Under pytest-xdist, keeps a case's checks on one worker: they share their runs."""

from typing import Any

import pytest
from xdist.scheduler import LoadGroupScheduling

from ampcheck.cases.ids import TestId


class CaseScheduling(LoadGroupScheduling):
    def _split_scope(self, nodeid: str) -> str:
        if TestId.parse(nodeid).is_whole:
            return nodeid.rpartition("::")[0]
        return super()._split_scope(nodeid)

    def remove_node(self, node: Any) -> str | None:
        """Drops the test that killed a worker. xdist would otherwise give it to the next worker
        too.
        """
        work = self.assigned_work[node]
        crashed = next((test for tests in work.values() for test in tests if not tests[test]), None)
        if crashed is not None:
            work[self._split_scope(crashed)][crashed] = True
        self.assigned_work[node] = {key: own for key, own in work.items() if not all(own.values())}
        super().remove_node(node)
        return crashed


class Scheduling:
    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> CaseScheduling | None:
        # loadscope and loadfile already keep a case together.
        splits_cases = config.getoption("dist") in ("load", "loadgroup", "worksteal")
        return CaseScheduling(config, log) if splits_cases else None
