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
    make_optimizer: Callable[[Any], Any] | None = None
    make_scaler: Callable[[], Any] | None = None
    save_state: Callable[[Any, Any, Any], Any] | None = None
    load_state: Callable[[Any, Any, Any, Any], Any] | None = None
    AMPCHECK: Mapping[str, Any] = field(default_factory=dict)
