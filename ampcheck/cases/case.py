"""What is checked: a model with its data and its training step."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Case:
    """The functions of a model module, for files that hold several models."""

    name: str
    make_model: Callable[[], Any]
    make_data: Callable[[], Iterable[Any]]
    compute_loss: Callable[[Any, Any], Any] | None = None
    train_step: Callable[[Any, Any, Any, Any], Any] | None = None
    compute_outputs: Callable[[Any, Any], Any] | None = None
    make_optimizer: Callable[[Any], Any] | None = None
    make_scaler: Callable[[], Any] | None = None
    save_state: Callable[[Any, Any, Any], Any] | None = None
    load_state: Callable[[Any, Any, Any, Any], Any] | None = None
    AMPCHECK: Mapping[str, Any] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        """A case that only has `compute_outputs` is served, and not trained."""
        return self.compute_outputs is None or bool(self.compute_loss or self.train_step)

    @property
    def functions(self) -> frozenset[str]:
        """The names of the functions that it has."""
        return frozenset(name for name, value in vars(self).items() if callable(value))
