"""The pytest plugin's entry point.

pytest loads this module in every run, so it imports torch and the rest of ampcheck only when an
option or a marker asks for them.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any
from unittest import TestCase

import pytest

from ampcheck.errors import InputError
from ampcheck.plugin import options
from ampcheck.plugin.imports import import_plainly

if TYPE_CHECKING:
    from ampcheck.plugin.marker import AmpTarget


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Opens the session's virtual GPU now, because conftest.py may ask whether there is a GPU."""
    if (profile := options.session_profile(early_config)) is None:
        return
    import_plainly()
    # torch comes first: in a child process, importing it opens the parent's virtual GPU.
    import torch  # noqa: F401

    from ampcheck.plugin.layers import session_gpu_count
    from ampcheck.plugin.session_gpu import SessionGpu

    try:
        gpu = SessionGpu(profile, session_gpu_count(early_config))
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    gpu.open()
    early_config.add_cleanup(gpu.close)
    early_config.pluginmanager.register(gpu, "ampcheck-virtual-gpu")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ampcheck(profiles=..., modes=...): run this test once for each GPU profile and "
        "precision mode, on a virtual GPU unless the profile is the detected one.",
    )
    if not options.asks_for_checks(config) or config.getoption("help"):
        return
    import_plainly()
    from ampcheck.plugin.start import start

    try:
        start(config)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marked = metafunc.definition.get_closest_marker("ampcheck")
    if marked or "ampcheck_target" in metafunc.fixturenames:
        from ampcheck.plugin.marker import parametrize

        parametrize(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """pytest does not parametrize the methods of a `unittest.TestCase`, so ampcheck does."""
    report = yield
    is_unittest = isinstance(collector, pytest.Class) and issubclass(collector.obj, TestCase)
    if is_unittest and any(map(_has_targets, report.result)):
        from ampcheck.plugin.marker import copies_for_targets

        try:
            report.result = [
                each
                for node in report.result
                for each in (copies_for_targets(node) if _has_targets(node) else [node])
            ]
        except InputError as error:
            return pytest.CollectReport(collector.nodeid, "failed", str(error), None)
    return report


def _has_targets(node: Any) -> bool:
    if not isinstance(node, pytest.Function):
        return False
    return bool(node.get_closest_marker("ampcheck")) or "ampcheck_target" in node.fixturenames


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and _has_targets(item):
        from ampcheck.plugin.marker import prepare

        prepare(item)


@pytest.fixture
def ampcheck_target(request: pytest.FixtureRequest) -> Iterator["AmpTarget"]:
    """Runs the test on each GPU profile in each precision mode, and says which is current."""
    from ampcheck.plugin.marker import entered

    with entered(request) as target:
        yield target
