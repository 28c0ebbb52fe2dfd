"""Streams, events and generators. The virtual GPU runs every op at once, so none has to wait."""

import time
from typing import Any

import torch

from ampcheck.hooks import private

_Generator = torch.Generator
_Stream = torch.Stream


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """The CPU's time for the simulation, which says nothing about the GPU's."""
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...
    def synchronize(self) -> None: ...


class Stream:
    cuda_stream = stream_id = priority = 0
    device_type = 1  # c10::DeviceType::CUDA

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        self.device_index = private.device_index(device, optional=True)
        self.device = torch.device("cuda", self.device_index)

    def __enter__(self) -> "Stream":
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def __exit__(self, *exception: object) -> None: ...
    def wait_event(self, event: Event) -> None: ...
    def wait_stream(self, stream: "Stream") -> None: ...
    def synchronize(self) -> None: ...


class CudaGenerator(_Generator):
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", 0)


def check_generator(generator: Any, device_type: str) -> None:
    """The default generator is exempt, since it stands for the GPU's as well as the CPU's."""
    if generator.device.type != device_type and generator is not torch.default_generator:
        raise RuntimeError(
            f"Expected a '{device_type}' device type for generator "
            f"but found '{generator.device.type}'"
        )


class _MakesGenerators(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return CudaGenerator() if torch.device(device).type == "cuda" else _Generator(device)


class Generator(metaclass=_MakesGenerators):
    """Stands for `torch.Generator`, whose CUDA form needs a driver."""
