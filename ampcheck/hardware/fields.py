"""The fields of a profile's TOML file, and the values that each accepts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampcheck.errors import InputError, unknown

GIB = 2**30


@dataclass(frozen=True)
class Field:
    """One field of a profile file. `expected` describes its valid values for error messages."""

    expected: str
    parse: Callable[[Any], Any]
    """Converts a TOML value to the value for `Profile`, or returns None if it is invalid."""


def _number(smallest: float, largest: float) -> Field:
    def parse(value: Any) -> float | None:
        is_number = type(value) in (int, float)
        return float(value) if is_number and smallest <= value <= largest else None

    return Field(f"a number from {smallest:g} to {largest:g}", parse)


def _count(largest: int) -> Field:
    def parse(value: Any) -> int | None:
        return value if type(value) is int and 1 <= value <= largest else None

    return Field(f"a whole number from 1 to {largest}", parse)


def _version(length: int, example: str) -> Field:
    def parse(value: Any) -> tuple[int, ...] | None:
        text = ".".join(map(str, value)) if isinstance(value, list) else str(value).strip()
        if not re.fullmatch(rf"[1-9][0-9]?(\.[0-9]{{1,3}}){{0,{length - 1}}}", text):
            return None
        return (*map(int, text.split(".")), 0, 0)[:length]

    return Field(f'a version such as "{example}"', parse)


def _text(value: Any) -> str | None:
    return value.strip() if isinstance(value, str) and value.strip() else None


def _texts(value: Any) -> tuple[str, ...] | None:
    texts = value if isinstance(value, list) else [value]
    return tuple(texts) if all(map(_text, texts)) else None


def _device(value: Any) -> str | None:
    return value.lower() if str(value).lower() in ("cuda", "cpu") else None


FIELDS = {
    "extends": Field("the name of a profile or the path of a TOML file", _text),
    "device": Field('"cuda" or "cpu"', _device),
    "device_name": Field("text", _text),
    "capability": _version(2, "8.6"),
    "memory_gib": _number(0.001, 1e5),
    "multiprocessors": _count(10_000),
    "cudnn": _version(3, "9.10.2"),
    "cublas": _count(99),
    "bandwidth_gb_s": _number(0.1, 1e6),
    "fp32_tflops": _number(0.001, 1e6),
    "tensor_tflops": _number(0, 1e6),
    "tf32_tflops": _number(0, 1e6),
    "fp8_tflops": _number(0, 1e6),
    "sustained_clock": _number(0.01, 1.5),
    "bandwidth_efficiency": _number(0.01, 1),
    "usable_memory": _number(0.01, 1),
    "host_us_per_op": _number(0.01, 1e4),
    "sources": Field("a list of texts", _texts),
}
REQUIRED = ("capability", "memory_gib", "multiprocessors", "bandwidth_gb_s", "fp32_tflops")


def parse_fields(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Validates and converts the fields read from `path`. Raises `InputError` for a bad one."""
    values = {}
    for key, value in table.items():
        name = re.sub(r"[\s-]+", "_", key.strip().lower())
        if name not in FIELDS:
            raise unknown("field", key, FIELDS, where=str(path))
        if name in values:
            raise InputError(f"{path}: the field {name!r} is given twice.")
        values[name] = FIELDS[name].parse(value)
        if values[name] is None:
            expected = FIELDS[name].expected
            raise InputError(f"{path}: the field {name!r} must be {expected}, not {value!r:.60}.")
    return values


def check_complete(values: Mapping[str, Any], path: Path) -> None:
    """Raises `InputError` if a GPU profile lacks a required field."""
    missing = [name for name in REQUIRED if name not in values]
    if missing and values.get("device") != "cpu":
        raise InputError(
            f"{path}: the field {missing[0]!r} is missing. Give it {FIELDS[missing[0]].expected}, "
            'or start from a similar GPU with extends = "a100".'
        )
