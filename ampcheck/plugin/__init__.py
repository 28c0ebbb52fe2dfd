"""The pytest plugin. pytest loads this in every run, so all else waits until it is asked for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from ampcheck.errors import InputError
from ampcheck.plugin import options
from ampcheck.plugin.imports import import_plainly

if TYPE_CHECKING:
    from ampcheck.plugin.marker import AmpTarget


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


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


def pytest_itemcollected(item: pytest.Item) -> None:
    parameters = getattr(getattr(item, "callspec", None), "params", ())
    if isinstance(item, pytest.Function) and "ampcheck_target" in parameters:
        from ampcheck.plugin.marker import enter_first

        enter_first(item)


@pytest.fixture
def ampcheck_target(request: pytest.FixtureRequest) -> Iterator["AmpTarget"]:
    """Runs the test on each GPU profile in each precision mode, and says which is current."""
    from ampcheck.plugin.marker import entered

    with entered(*request.param) as target:
        yield target
