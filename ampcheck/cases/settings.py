"""A case's settings, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampcheck.cases import values
from ampcheck.cases.ignore import Ignore, read_ignores
from ampcheck.errors import InputError, unknown
from ampcheck.findings import CHECKS
from ampcheck.hardware.modes import find_mode
from ampcheck.hardware.target import Target
from ampcheck.verdict import Finding

MAX_STEPS = 10_000
MAX_SEED = 2**32 - 1  # NumPy rejects larger seeds.
MAX_BATCH_SIZE = 2**24
MAX_DEVICES = 16
MAX_WORLD_SIZE = 4096
MAX_TOTAL_STEPS = 10**9
MAX_TIMEOUT = 86_400


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A case's settings. docs/running.md describes each."""

    steps: int = 30
    seed: int = 0
    profiles: tuple[str, ...] | None = None
    modes: tuple[str, ...] = ("fp16", "bf16")
    checks: tuple[str, ...] = CHECKS
    batch_size: int | None = None
    batch_shape: tuple[int, ...] | None = None
    """The production shape of the batch's first tensor. It sets `batch_size` too."""
    full_size_args: tuple[str, ...] = ()
    total_steps: int | None = None
    budget: float = 60.0
    """Processor seconds after which one run of `full_size` or `long_run` is cut off."""
    min_speedup: float = 1.0
    max_memory_mib: float | None = None
    max_memory_ratio: float | None = None
    min_tensor_core_share: float = 0.5
    loss_tolerance: float | None = None
    gradient_tolerance: float | None = None
    ignore: tuple[Ignore, ...] = ()
    world_size: int = 1
    sharding: str = "ddp"
    gpus: int = 1
    loss_scale: str | float = "dynamic"
    input_range: tuple[float, float] | None = None
    timeout: float = 300.0
    """Seconds that a script or a rank may go without progress."""
    writable: tuple[str, ...] = ()
    """Folders in which a script may really write."""
    network: bool = False
    """Whether a script may use the network freely, until its compared steps end."""
    whole_script: bool = True
    """Whether a script goes on past the compared steps, and is resumed from its checkpoint."""
    require_coverage: bool = False
    """Whether code that no compared run reached is a failure."""
    against: str | None = None
    """The git revision with which `equivalence` compares the case."""
    given: frozenset[str] = frozenset()
    """The names of the settings that the user gave, even if the value equals the default."""
    is_at_full_size: bool = False
    """Whether the compared steps themselves have the production size. Only `full_size` sets it."""
    files: Path | None = None
    """Files that the case sees in place of the user's, in a sandbox. Only `equivalence` sets it."""

    @property
    def production_shape(self) -> tuple[int, ...] | None:
        """The first lengths of the batch's first tensor in production, if they are given."""
        return self.batch_shape or ((self.batch_size,) if self.batch_size else None)

    @property
    def has_production_size(self) -> bool:
        return bool(self.production_shape or self.full_size_args)

    @property
    def ranks(self) -> int:
        """The number of ranks that really run. A cluster's would not fit one machine."""
        return self.world_size if self.world_size <= MAX_DEVICES else 2

    def is_set(self, name: str) -> bool:
        """Whether the user chose this setting, as opposed to leaving it at its default."""
        return name in self.given or getattr(self, name) != getattr(_DEFAULTS, name)

    def ignored(self, finding: Finding, target: Target) -> str | None:
        """Returns the user's reason for accepting this finding, or None if it is not accepted."""
        return next((rule.reason for rule in self.ignore if rule.covers(finding, target)), None)


_DEFAULTS = Settings()


def _modes(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(mode.name for mode in values.each(value, find_mode)))


def _checks(value: Any) -> tuple[str, ...]:
    chosen = values.each(value, lambda name: values.one_of("check", name, CHECKS))
    return tuple(check for check in CHECKS if check in chosen)


_READERS: dict[str, values.Reader] = {
    "steps": values.whole_number(1, MAX_STEPS),
    "seed": values.whole_number(0, MAX_SEED),
    "profiles": values.names,
    "modes": _modes,
    "checks": _checks,
    "batch_size": values.whole_number(1, MAX_BATCH_SIZE),
    "batch_shape": values.shape,
    "full_size_args": values.arguments,
    "total_steps": values.whole_number(1, MAX_TOTAL_STEPS),
    "budget": values.between(0.1, MAX_TIMEOUT),
    "min_speedup": values.between(0),
    "max_memory_mib": values.positive,
    "max_memory_ratio": values.positive,
    "min_tensor_core_share": values.between(0, 1),
    "loss_tolerance": values.between(0),
    "gradient_tolerance": values.between(0),
    "ignore": read_ignores,
    "world_size": values.whole_number(1, MAX_WORLD_SIZE),
    "sharding": lambda value: values.one_of("sharding", value, ("ddp", "fsdp")),
    "gpus": values.whole_number(1, MAX_DEVICES),
    "loss_scale": values.loss_scale,
    "input_range": values.interval,
    "timeout": values.between(0.1, MAX_TIMEOUT),
    "writable": values.names,
    "network": values.switch,
    "whole_script": values.switch,
    "require_coverage": values.switch,
    "against": values.revision,
}
SETTING_NAMES = tuple(_READERS)


def read_layer(raw: object, where: str, folder: Path = Path(), prefix: str = "") -> dict[str, Any]:
    """Validates the settings from one source, such as the ini file, and returns them parsed.

    `where` names that source in error messages. Relative paths start from `folder`.
    """
    if not isinstance(raw, Mapping):
        raise InputError(f"{where} must be a dict of settings, not {type(raw).__name__}.")
    layer: dict[str, Any] = {}
    for key, value in raw.items():
        name = values.spelling(key).removeprefix(prefix)
        if name not in _READERS:
            raise unknown("setting", str(key), [prefix + known for known in _READERS], where)
        if name in layer:
            raise InputError(f"{prefix}{name} is set twice in {where}. Keep one.")
        if value is not None:
            layer[name] = values.read_value(prefix + name, value, _READERS[name], where)
    if "batch_shape" in layer and layer.get("batch_size") not in (None, layer["batch_shape"][0]):
        raise InputError(f"batch_size and batch_shape in {where} disagree. Keep one.")
    if "profiles" in layer:
        layer["profiles"] = tuple(_anchored(name, folder) for name in layer["profiles"])
    if "writable" in layer:
        layer["writable"] = tuple(str(folder / Path(n).expanduser()) for n in layer["writable"])
    return layer


def combine(*layers: Mapping[str, Any]) -> Settings:
    """Merges layers of settings. Later layers override earlier ones, but `ignore` rules add up."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged |= layer
        if shape := merged.get("batch_shape"):
            size = layer.get("batch_size") or shape[0]
            merged |= {"batch_size": size, "batch_shape": (size, *shape[1:])}
    given = frozenset(merged)
    merged["ignore"] = tuple(rule for layer in layers[::-1] for rule in layer.get("ignore", ()))
    return Settings(**merged, given=given)


def make_settings(**raw: Any) -> Settings:
    """Returns the settings for values that are written as a user writes them in `AMPCHECK`."""
    return combine(read_layer(raw, "the settings"))


def _anchored(profile: str, folder: Path) -> str:
    return (
        str(folder / Path(profile).expanduser()) if profile.lower().endswith(".toml") else profile
    )
