"""`Case`, the thing that ampcheck checks: a model with its data and its training step."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Case:
    """A model with its data and its training step.

    The fields are the functions that a model module defines, so one file can hold several cases.

        small = ampcheck.Case(
            name="small",
            make_model=lambda: Net(width=64),
            make_data=make_data,
            compute_loss=compute_loss,
            AMPCHECK={"steps": 10},
        )
    """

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
        """False for an inference-only case, which has `compute_outputs` but no loss or step."""
        return self.compute_outputs is None or bool(self.compute_loss or self.train_step)

    @property
    def functions(self) -> frozenset[str]:
        """The names of the functions that the case defines."""
        return frozenset(name for name, value in vars(self).items() if callable(value))
