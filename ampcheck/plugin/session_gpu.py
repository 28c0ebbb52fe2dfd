"""`--ampcheck-virtual-gpu`: runs a whole pytest session on a virtual GPU."""

import subprocess
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest
import torch

from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.hooks.patching import Patches
from ampcheck.plugin.items import ResultItem
from ampcheck.virtual.children import virtual_gpu_with_children
from ampcheck.virtual.limits import (
    NotSimulated,
    feature_that_stopped_a_child,
    feature_that_stopped_a_test,
)
from ampcheck.virtual.signatures import replace_function

_SKIPPED = "The virtual GPU cannot simulate"


class SessionGpu:
    """The plugin that keeps a virtual GPU open, and skips the tests that it cannot simulate."""

    def __init__(self, profile: str, count: int) -> None:
        self._name, self._count = profile, count
        self._profile = find_profile(profile)
        if self._profile.is_cpu:
            raise InputError("The virtual GPU needs the profile of a GPU, such as t4, and not cpu.")
        self._stack = Patches()

    def open(self) -> None:
        self._stack.enter_context(virtual_gpu_with_children(self._name, self._count))
        replace_function(self._stack, torch.cuda, "set_sync_debug_mode", _refuse_sync_debugging)

    def close(self) -> None:
        self._stack.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """ampcheck's own checks choose their devices, and may have to time the real CPU."""
        if not isinstance(item, ResultItem):
            return (yield)
        self.close()
        try:
            return (yield)
        finally:
            self.open()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not isinstance(item, ResultItem):
            _skip_if_unsimulated(report, call, item, (item.location[1] or 0) + 1)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A test module may compile a CUDA extension as it is imported."""
        report = yield
        _skip_if_unsimulated(report, getattr(report, "call", None), collector, 1)
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        cards = f"{self._count} x " if self._count > 1 else ""
        terminalreporter.write_line(
            f"ampcheck: The GPU was virtual ({cards}{self._profile.device_name}). All CUDA results "
            "were simulated on the CPU."
        )
        skipped = terminalreporter.stats.get("skipped", [])
        features = Counter(filter(None, (getattr(r, "unsimulated", None) for r in skipped)))
        if count := features.total():
            tests = "1 test was" if count == 1 else f"{count} tests were"
            listed = ", ".join(f"{name} ({n})" for name, n in features.most_common())
            terminalreporter.write_line(
                f"ampcheck: {tests} skipped for what it cannot simulate: {listed}."
            )


def _refuse_sync_debugging(mode: int | str) -> None:
    """A test that asserts that its code never synchronises would otherwise pass unchecked."""
    if mode not in (0, "default"):
        raise NotSimulated("the detection of synchronising calls (set_sync_debug_mode)")


def _skip_if_unsimulated(report: Any, call: Any, node: Any, line: int) -> None:
    if not (report.failed and call and call.excinfo):
        return
    error = call.excinfo.value
    feature = feature_that_stopped_a_test(error)
    if feature is None and isinstance(error, subprocess.CalledProcessError):
        # The child's traceback is in the error if the test captured it, and else with pytest.
        feature = feature_that_stopped_a_child(
            str(error.stderr or error.output or report.capstderr)
        )
    if feature:
        report.outcome = "skipped"
        report.longrepr = (str(node.path), line, f"Skipped: {_SKIPPED} {feature}.")
        report.unsimulated = feature  # xdist sends a report's attributes to the controller.
