"""Chooses among several GPUs without making a context on any of them.

A context takes hundreds of MiB, and fails on a card that another job holds exclusively.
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
    """A row of nvidia-smi."""

    number: str
    uuid: str
    free_bytes: int


@cache
def listed_cards() -> list[Card]:
    """Empty where nvidia-smi cannot tell. It is asked once, since a check takes memory itself."""
    try:
        table = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30)
        rows = [line.split(", ") for line in table.stdout.splitlines()]
        return [Card(number, uuid, int(mib) * 2**20) for number, uuid, mib in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def put_freest_first() -> None:
    """Makes the visible GPU with most free memory `cuda:0`, which is what users' code names.

    The driver reads the order once, so after its start nothing is changed.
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
    """Indices where they are unambiguous, since scripts and libraries often parse them as integers.

    nvidia-smi numbers the cards by their bus, and CUDA does so only when told to.
    """
    if os.environ.setdefault(ORDER, "PCI_BUS_ID") == "PCI_BUS_ID":
        return [card.number for card in cards]
    return [card.uuid for card in cards]


def _driver_has_started() -> bool:
    """`torch.cuda.is_available()` starts it too, and torch keeps no note of that."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
