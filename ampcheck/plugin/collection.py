"""Adds the requested cases to pytest's collection."""

from collections.abc import Generator, Iterator
from itertools import count

import pytest

from ampcheck.api.collect import collect
from ampcheck.cases.ids import file_id
from ampcheck.cases.layers import Layers
from ampcheck.cases.requests import Request
from ampcheck.plugin.items import BrokenItem, items_of


class Group(pytest.Collector):
    """A collector for a file or a named case. It is no `pytest.File`, because --lf skips those
    without collecting them.
    """

    children: list[pytest.Item | pytest.Collector]

    def collect(self) -> list[pytest.Item | pytest.Collector]:
        return self.children


class Collection:
    """The part of the plugin that turns the collected cases into pytest's tree of tests."""

    def __init__(self, requests: list[Request], layers: Layers) -> None:
        self.requests = requests
        self.layers = layers

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            report.result.extend(self._files(collector))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # A broken module has no checks for -k to select, and must not vanish for that.
        broken = [item for item in items if isinstance(item, BrokenItem)]
        items[:] = [item for item in items if not isinstance(item, BrokenItem)]
        yield
        items.extend(broken)  # Last, so that -x does not let them stop the others.

    def _files(self, session: pytest.Session) -> Iterator[Group]:
        root, positions = session.config.rootpath, count()
        for path, entries in collect(self.requests, self.layers, root).items():
            file = Group.from_parent(session, name=path.name, path=path, nodeid=file_id(path, root))
            file.children = []
            for entry in entries:
                parent = file
                if entry.id != file.nodeid:
                    parent = Group.from_parent(file, name=entry.id.rpartition("::")[2])
                    parent.children = []
                    file.children.append(parent)
                for item in items_of(parent, entry):
                    item.position = next(positions)
                    parent.children.append(item)
            yield file
