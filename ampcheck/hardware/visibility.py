"""Chooses among several GPUs without creating a CUDA context on any of them.

A context takes hundreds of MiB, and cannot be created on a card that another job holds exclusively.
"""

import ctypes
import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits"]
_NOT_INITIALIZED = 3
"""CUDA_ERROR_NOT_INITIALIZED in cuda.h."""


class Card(NamedTuple):
    """One GPU as nvidia-smi lists it."""

    number: str
    uuid: str
    free_bytes: int


@cache
def listed_cards() -> list[Card]:
    """Returns the GPUs that nvidia-smi lists, or an empty list if the query fails.

    The result is cached, because ampcheck's own runs would change the free memory.
    """
    try:
        table = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30)
        rows = [line.split(", ") for line in table.stdout.splitlines()]
        return [Card(number, uuid, int(mib) * 2**20) for number, uuid, mib in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def put_freest_first() -> None:
    """Reorders CUDA_VISIBLE_DEVICES so that the GPU with the most free memory becomes `cuda:0`.

    Users' code usually runs on `cuda:0`. The driver reads the order only once, so this does nothing
    if the driver has already started.
    """
    cards = listed_cards()
    if len(cards) < 2 or _driver_has_started():
        return

    def free_bytes(name: str) -> int | None:
        named = (card for card in cards if name == card.number or card.uuid.startswith(name))
        return next((card.free_bytes for card in named), None) if name else None

    names = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else _names_of(cards)
    # An entry that names no card, such as -1, hides all that follow it.
    if None not in map(free_bytes, names):
        os.environ[VISIBLE] = ",".join(sorted(names, key=lambda name: -(free_bytes(name) or 0)))


def _names_of(cards: list[Card]) -> list[str]:
    """Returns the names by which to list these cards in CUDA_VISIBLE_DEVICES.

    Indices are preferred, because scripts and libraries often parse the variable as integers. But
    nvidia-smi numbers cards in PCI bus order, and CUDA does so only if CUDA_DEVICE_ORDER says so.
    If the user chose another order, UUIDs are used.
    """
    if os.environ.setdefault(ORDER, "PCI_BUS_ID") == "PCI_BUS_ID":
        return [card.number for card in cards]
    return [card.uuid for card in cards]


def _driver_has_started() -> bool:
    """Whether the CUDA driver is initialized in this process.

    The driver is asked directly, because `torch.cuda.is_available()` also initializes it and torch
    does not record that.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
