"""Parses one setting's value, from a Python object or from ini or command-line text."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

from ampcheck.errors import InputError, unknown

Reader = Callable[[Any], Any]
T = TypeVar("T")


class WrongValue(Exception):
    """Raised with a description of the valid values.

    The caller adds the setting's name and place.
    """


def spelling(name: object) -> str:
    """Normalises a name, so that "Min Speedup" and "min-speedup" both become "min_speedup"."""
    return re.sub(r"[\s-]+", "_", trimmed(str(name)).lower())


def trimmed(text: str) -> str:
    """Strips any byte-order mark, spaces and quotes from around a value."""
    text = text.replace("\ufeff", "").strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if quoted and text[0] not in text[1:-1] else text


def one_of(kind: str, name: object, valid: Iterable[str]) -> str:
    """Returns the valid option that `name` spells, or raises `InputError` with the choices."""
    by_spelling = {spelling(option): option for option in valid}
    if spelling(name) not in by_spelling:
        raise unknown(kind, trimmed(str(name)), by_spelling.values())
    return by_spelling[spelling(name)]


def number(value: Any) -> float:
    """Converts a value to a float. Anything else becomes NaN, which fails every range check."""
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return math.nan
    try:
        return float(trimmed(value) if isinstance(value, str) else value)
    except (ValueError, OverflowError):
        return math.nan


def whole_number(low: int, high: int) -> Reader:
    def read(value: Any) -> int:
        if not (low <= number(value) <= high and number(value).is_integer()):
            raise WrongValue(f"a whole number from {low:,} to {high:,}")
        return int(number(value))

    return read


def between(low: float, high: float = math.inf) -> Reader:
    def read(value: Any) -> float:
        if not (low <= number(value) <= high and math.isfinite(number(value))):
            span = f"from {low:,g} to {high:,g}" if math.isfinite(high) else f"of {low:g} or more"
            raise WrongValue(f"a number {span}")
        return number(value)

    return read


def revision(value: Any) -> str:
    if not (isinstance(value, str) and trimmed(value)):
        raise WrongValue("the name of a git revision, such as main")
    return trimmed(value)


def positive(value: Any) -> float:
    if not 0 < number(value) < math.inf:
        raise WrongValue("a number above 0")
    return number(value)


def switch(value: Any) -> bool:
    if spelling(value) not in ("true", "false", "yes", "no", "on", "off", "1", "0"):
        raise WrongValue("true or false")
    return spelling(value) in ("true", "yes", "on", "1")


def loss_scale(value: Any) -> str | float:
    if spelling(value) == "dynamic":
        return "dynamic"
    if not 0 < number(value) < math.inf:
        raise WrongValue('"dynamic" or a number above 0')
    return number(value)


def interval(value: Any) -> tuple[float, float]:
    if isinstance(value, str):
        value = re.split(r"\s*,\s*|\s+", trimmed(value).strip("()[] "))
    ends = [number(end) for end in value] if isinstance(value, list | tuple) else []
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise WrongValue("two finite numbers, low then high, such as (0, 255)")
    return ends[0], ends[1]


def shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = re.split(r"[,x\s]+", trimmed(value).strip("()[], "))
    lengths = [number(each) for each in value] if isinstance(value, list | tuple) else []
    if not lengths or not all(1 <= each < 2**31 and each.is_integer() for each in lengths):
        raise WrongValue("a shape of whole numbers, such as (16, 4096)")
    return tuple(map(int, lengths))


def arguments(value: Any) -> tuple[str, ...]:
    """Parses a list of command-line arguments, or text that a shell would split into them."""
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    try:
        if isinstance(value, str):
            return tuple(shlex.split(value))
    except ValueError:
        pass
    raise WrongValue('arguments as a shell would read them, such as "--batch 64"')


def names(value: Any) -> tuple[str, ...]:
    """Parses a list of names, or names separated by commas or lines.

    A name may contain spaces, as "RTX 3090" does.
    """
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)  # xdist's workers must all collect in one order.
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        value = [value]
    parts = [part for entry in value for part in _split(entry)]
    if not parts:
        raise WrongValue("at least one name")
    return tuple(dict.fromkeys(parts))


def each(value: Any, find: Callable[[str], T]) -> list[T]:
    """Looks up every name with `find`.

    If a name is not found, it is split at its spaces, which separate values in pytest's own
    options.
    """
    found = []
    for name in names(value):
        try:
            found.append(find(name))
        except InputError:
            found += [find(word) for word in name.split()]
    return found


def _split(entry: Any) -> list[str]:
    if isinstance(entry, Real | Mapping | None):
        raise WrongValue("a name or a list of names")
    text = trimmed(str(entry))
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [name for part in re.split(r"[,\n]", text) if (name := trimmed(part))]


def read_value(name: str, value: Any, reader: Reader, where: str) -> Any:
    """Parses a value with `reader`, and adds the setting's name and place to any error."""
    try:
        return reader(value)
    except WrongValue as wanted:
        raise InputError(f"{name} in {where} must be {wanted}, not {value!r:.80}.") from None
    except InputError as error:
        raise InputError(f"{name} in {where}: {error}") from None
