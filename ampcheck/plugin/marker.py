"""The `ampcheck` marker and the `ampcheck_target` fixture, for users' own tests."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from inspect import signature
from typing import TYPE_CHECKING, Any
from unittest import TestCase

import pytest

from ampcheck.cases.settings import read_layer
from ampcheck.errors import InputError, unknown
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import unsupported
from ampcheck.hardware.target import Target
from ampcheck.plugin.layers import layers_of

if TYPE_CHECKING:
    import torch

FIXTURE = "ampcheck_target"
_ARGUMENTS = ("profiles", "modes", "gpus")
_TARGET = pytest.StashKey[tuple[Target, int]]()
"""The target and the number of GPUs of a unittest method, which can have no parameters."""


@dataclass(frozen=True, kw_only=True)
class AmpTarget:
    """The value of the `ampcheck_target` fixture: the profile and the mode of the running test."""

    profile: Profile
    mode: Mode

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.profile.device)

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.mode.dtype)

    def autocast(self) -> "torch.autocast":
        """Returns an autocast region, which is enabled in the modes fp16 and bf16."""
        import torch

        dtype = self.dtype if self.mode.autocast else None
        return torch.autocast(self.profile.device, dtype=dtype, enabled=self.mode.autocast)

    def scaler(self) -> "torch.amp.GradScaler":
        """Returns a `GradScaler`, which is enabled in the mode fp16."""
        import torch

        enabled = self.mode.autocast and self.mode.scales_loss
        return torch.amp.GradScaler(self.profile.device, enabled=enabled)


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Makes a test function run once for each of its targets."""
    try:
        targets, gpus = _targets_of(metafunc.definition)
    except InputError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    if FIXTURE not in metafunc.fixturenames:
        metafunc.fixturenames.append(FIXTURE)
    values = [pytest.param((each, gpus), id=each.name, marks=_skips(each)) for each in targets]
    metafunc.parametrize(FIXTURE, values, indirect=True)


def copies_for_targets(method: Any) -> Iterator[pytest.Item]:
    """Does for a method of a `unittest.TestCase` what `parametrize` does for a function."""

    class ForOneTarget(type(method)):  # type: ignore[misc]
        """pytest would look the method up by the item's name, which here ends in the target."""

        def _getinstance(self) -> TestCase:
            return self.cls(method.name)

        def _getobj(self) -> Any:
            return getattr(self.instance, method.name)

    targets, gpus = _targets_of(method)
    for target in targets:
        name = f"{method.name}[{target.name}]"
        item = ForOneTarget.from_parent(method.parent, name=name)
        item.originalname = method.name
        item.stash[_TARGET] = target, gpus
        item.fixturenames = [*item.fixturenames, FIXTURE]
        for mark in _skips(target):
            item.add_marker(mark)
        yield item


def prepare(item: pytest.Function) -> None:
    """Orders a marked test's fixtures, and lets Hypothesis accept `ampcheck_target`."""
    definitions = item._fixtureinfo.name2fixturedefs
    others = [name for name in item.fixturenames if name != FIXTURE]
    wider = [n for n in others if definitions.get(n) and definitions[n][-1].scope != "function"]
    narrow = [name for name in others if name not in wider]
    # Fixtures are built in this order, so those that end with the test are on the virtual GPU.
    item.fixturenames = [*wider, FIXTURE, *narrow]
    if hasattr(item.function, "_hypothesis_internal_use_settings"):
        arguments = signature(item.function).parameters
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        _adapt_hypothesis(item.function, any(n in arguments and n not in chosen for n in narrow))


def _adapt_hypothesis(test: Any, takes_other_fixtures: bool) -> None:
    """Hypothesis has no public way for a plugin to change one test's settings.

    It objects to a fixture that is not reset between examples, but `ampcheck_target` has no state
    to reset. It objects to a method that runs on several instances, and each target has its own.
    Its deadline would time the simulator.
    """
    from hypothesis import HealthCheck, settings

    before = test._hypothesis_internal_use_settings
    suppressed = {*before.suppress_health_check, HealthCheck.differing_executors}
    if not takes_other_fixtures:
        suppressed.add(HealthCheck.function_scoped_fixture)
    test._hypothesis_internal_use_settings = settings(
        before, deadline=None, suppress_health_check=suppressed
    )


@contextmanager
def entered(request: pytest.FixtureRequest) -> Iterator[AmpTarget]:
    """Opens the device and imposes the mode of the test that is about to run."""
    from ampcheck.api.caller import CALLERS_MODE

    target, gpus = request.node.stash.get(_TARGET, None) or request.param
    current = AmpTarget(profile=target.profile, mode=target.mode)
    if isinstance(request.instance, TestCase):  # Its methods cannot take fixtures as arguments.
        setattr(request.instance, FIXTURE, current)
    with _device(target.profile, gpus), CALLERS_MODE.imposed(target.mode, target.profile.device):
        yield current


def _targets_of(test: pytest.Item) -> tuple[list[Target], int]:
    """Returns the test's targets, and the number of GPUs that it gets."""
    layers = layers_of(test.config)
    settings = layers.settings(_marked_settings(test))
    targets = layers.targets(settings)
    if not settings.is_set("profiles"):
        targets = [target for target in targets if not target.profile.is_cpu]
    return targets, settings.gpus


def _device(profile: Profile, gpus: int) -> AbstractContextManager[object]:
    import torch

    from ampcheck.virtual.gpu import virtual_gpu

    if not profile.real:
        return virtual_gpu(profile, gpus)
    return nullcontext() if profile.is_cpu else torch.cuda.device(profile.device_index)


def _marked_settings(test: pytest.Item) -> dict[str, Any]:
    """A function's marker wins over its class's, and that over its module's."""
    where = f"the ampcheck marker of {test.name}"
    arguments: dict[str, Any] = {}
    for marker in reversed(list(test.iter_markers("ampcheck"))):
        if marker.args:
            raise InputError(f'Name the arguments in {where}: profiles=["t4"], modes=["fp16"].')
        arguments |= marker.kwargs
    for name in arguments:
        if name not in _ARGUMENTS:
            raise unknown("argument", name, _ARGUMENTS, where)
    return read_layer(arguments, where, test.path.parent)


def _skips(target: Target) -> list[pytest.MarkDecorator]:
    reason = unsupported(target.profile, target.mode)
    return [pytest.mark.skip(reason=reason)] if reason else []
