"""The `ignore` setting: the findings that the user has accepted, each with a reason."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ampcheck.cases.values import WrongValue, one_of, trimmed
from ampcheck.errors import InputError
from ampcheck.findings import CODES
from ampcheck.hardware.modes import find_mode
from ampcheck.hardware.target import Target
from ampcheck.verdict import Finding

_FIELDS = ("code", "reason", "module", "profile", "mode")
_FORM = '{"code": "reason"} or {"code": {"module": "head", "reason": "..."}}'


@dataclass(frozen=True, kw_only=True)
class Ignore:
    """One rule of the `ignore` setting."""

    code: str
    reason: str
    module: str | None = None
    """A module's name, which matches its submodules too. `*` matches any text."""
    profile: str | None = None
    mode: str | None = None

    def covers(self, finding: Finding, target: Target) -> bool:
        """Whether this rule accepts the finding on this target."""
        return (
            self.code == finding.code
            and self.mode in (None, target.mode.name)
            and (self.profile is None or _letters(self.profile) == _letters(target.profile.name))
            and self._covers_module(finding.module)
        )

    def _covers_module(self, module: str | None) -> bool:
        if self.module is None:
            return True
        patterns = (self.module, f"{self.module}.*")
        return module is not None and any(fnmatchcase(module, pattern) for pattern in patterns)


def read_ignores(value: Any) -> tuple[Ignore, ...]:
    """Parses the `ignore` setting from a dict, a list, or the lines of an ini file."""
    return tuple(_checked(entry) for entry in _entries(value))


def _entries(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, str):
        yield from (_from_line(line) for line in value.splitlines() if line.strip())
    elif isinstance(value, Mapping) and "code" in value:
        yield value
    elif isinstance(value, Mapping):
        for code, rules in value.items():
            for rule in rules if isinstance(rules, list | tuple) else [rules]:
                yield {**(rule if isinstance(rule, Mapping) else {"reason": rule}), "code": code}
    elif isinstance(value, list | tuple) and all(isinstance(v, str | Mapping) for v in value):
        for entry in value:
            yield from _entries(entry)
    else:
        raise WrongValue(_FORM)


def _from_line(line: str) -> dict[str, str]:
    """Parses one line of an ini file, such as `code module=head profile=t4: the reason`."""
    rule, _, reason = trimmed(line).partition(":")
    code, *narrowing = re.split(r"\s+(\w+)\s*=", rule)
    return {
        **dict(zip(narrowing[::2], narrowing[1::2], strict=True)),
        "code": code,
        "reason": reason,
    }


def _checked(entry: Mapping[str, Any]) -> Ignore:
    given = {one_of("field", key, _FIELDS): text for key, text in entry.items() if text is not None}
    if "code" not in given or not all(isinstance(text, str) for text in given.values()):
        raise WrongValue(_FORM)
    fields = {key: trimmed(text) for key, text in given.items()}
    fields["code"] = code = one_of("finding code", fields["code"], CODES)
    if not fields.get("reason"):
        raise InputError(
            f'{code} needs a reason: {{"{code}": "your reason"}}, '
            f"or in an ini file `{code}: your reason`."
        )
    if "mode" in fields:
        fields["mode"] = find_mode(fields["mode"]).name
    return Ignore(**fields)


def _letters(profile: str) -> str:
    return re.sub(r"[\W_]+", "", profile.lower())
