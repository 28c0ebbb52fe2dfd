"""Under pytest-xdist, decides which tests share a worker, and which may run at the same time."""

from collections.abc import Generator
from typing import Any

import pytest
from xdist.scheduler import LoadGroupScheduling

from ampcheck.cases.ids import TestId
from ampcheck.plugin.items import CheckItem


class CaseScheduling(LoadGroupScheduling):
    """Keeps a case's checks on one worker, since they share their runs."""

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


class Turns:
    """A worker's plugin that keeps all other tests from running beside one of `equivalence`."""

    _is_needed = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._is_needed = any(map(_runs_another_revision, session.items))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not self._is_needed:
            return (yield)
        from ampcheck.drivers.processes.turns import turn_in  # Imports torch.

        with turn_in(item.config.rootpath, alone=_runs_another_revision(item)):
            return (yield)


def _runs_another_revision(item: pytest.Item) -> bool:
    return isinstance(item, CheckItem) and item.check == "equivalence"
