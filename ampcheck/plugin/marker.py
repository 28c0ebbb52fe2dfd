"""The `ampcheck` marker and the `ampcheck_target` fixture, for users' own tests."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from ampcheck.cases.settings import Settings, read_layer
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


@dataclass(frozen=True, kw_only=True)
class AmpTarget:
    """The profile and the mode that a test is running in."""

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
        """Enabled in fp16 and bf16."""
        import torch

        dtype = self.dtype if self.mode.autocast else None
        return torch.autocast(self.profile.device, dtype=dtype, enabled=self.mode.autocast)

    def scaler(self) -> "torch.amp.GradScaler":
        """Enabled in fp16."""
        import torch

        enabled = self.mode.autocast and self.mode.scales_loss
        return torch.amp.GradScaler(self.profile.device, enabled=enabled)


def parametrize(metafunc: pytest.Metafunc) -> None:
    try:
        layers = layers_of(metafunc.config)
        settings = layers.settings(_marked_settings(metafunc))
        targets = layers.targets(settings)
    except InputError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    if not settings.is_set("profiles"):
        targets = [target for target in targets if not target.profile.is_cpu]
    if FIXTURE not in metafunc.fixturenames:
        metafunc.fixturenames.append(FIXTURE)
    metafunc.parametrize(FIXTURE, [_param(target, settings) for target in targets], indirect=True)


def enter_first(item: pytest.Function) -> None:
    """The test's other fixtures are built on the virtual GPU too, unless they outlive the test."""
    definitions = item._fixtureinfo.name2fixturedefs
    others = [name for name in item.fixturenames if name != FIXTURE]
    wider = [n for n in others if definitions.get(n) and definitions[n][-1].scope != "function"]
    item.fixturenames = [*wider, FIXTURE, *(name for name in others if name not in wider)]


@contextmanager
def entered(target: Target, gpus: int) -> Iterator[AmpTarget]:
    from ampcheck.run.precision import precision

    with _device(target.profile, gpus), precision(target.mode, target.profile.device):
        yield AmpTarget(profile=target.profile, mode=target.mode)


def _device(profile: Profile, gpus: int) -> AbstractContextManager[object]:
    import torch

    from ampcheck.virtual.gpu import virtual_gpu

    if not profile.real:
        return virtual_gpu(profile, gpus)
    return nullcontext() if profile.is_cpu else torch.cuda.device(profile.device_index)


def _marked_settings(metafunc: pytest.Metafunc) -> dict[str, Any]:
    """A function's marker wins over its class's, and that over its module's."""
    where = f"the ampcheck marker of {metafunc.definition.name}"
    arguments: dict[str, Any] = {}
    for marker in reversed(list(metafunc.definition.iter_markers("ampcheck"))):
        if marker.args:
            raise InputError(f'Name the arguments in {where}: profiles=["t4"], modes=["fp16"].')
        arguments |= marker.kwargs
    for name in arguments:
        if name not in _ARGUMENTS:
            raise unknown("argument", name, _ARGUMENTS, where)
    return read_layer(arguments, where, metafunc.definition.path.parent)


def _param(target: Target, settings: Settings) -> Any:
    reason = unsupported(target.profile, target.mode)
    marks = [pytest.mark.skip(reason=reason)] if reason else []
    return pytest.param((target, settings.gpus), id=target.name, marks=marks)
