"""Stand-ins for CUDA's streams, events and generators.

The virtual GPU finishes each op before it starts the next, so nothing ever has to wait.
"""

import threading
import time
from typing import Any

import torch

from ampcheck.hooks import private

_Generator = torch.Generator


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream | None] = {}
        """The stream that this thread has chosen on each device, if any."""


CURRENT = _Current()


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """Returns the time that the simulation took, which says nothing about a real GPU's."""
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
        self._outer: list[Stream | None] = []

    def __enter__(self) -> "Stream":
        self._outer.append(CURRENT.streams.get(self.device_index))
        CURRENT.streams[self.device_index] = self
        return self

    def __exit__(self, *exception: object) -> None:
        CURRENT.streams[self.device_index] = self._outer.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None: ...
    def wait_stream(self, stream: "Stream") -> None: ...
    def synchronize(self) -> None: ...


class CudaGenerator(_Generator):
    """A CPU generator that says that it is on a GPU."""

    index = 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self.index)

    def __reduce__(self) -> Any:
        return _cuda_generator, (self.index, self.get_state())


def _cuda_generator(index: int, state: torch.Tensor | None = None) -> CudaGenerator:
    generator = CudaGenerator()
    generator.index = index
    if state is not None:
        generator.set_state(state)
    return generator


def check_generator(generator: Any, device_type: str) -> None:
    """Raises torch's error if the generator is on another type of device than the op.

    The default generator is exempt, because it serves both the CPU and the virtual GPU.
    """
    if generator.device.type != device_type and generator is not torch.default_generator:
        raise RuntimeError(
            f"Expected a '{device_type}' device type for generator "
            f"but found '{generator.device.type}'"
        )


class _MakesGenerators(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        parsed = torch.device(device)
        return _cuda_generator(parsed.index or 0) if parsed.type == "cuda" else _Generator(device)


class Generator(metaclass=_MakesGenerators):
    """Replaces `torch.Generator`, because `torch.Generator("cuda")` needs a driver."""
