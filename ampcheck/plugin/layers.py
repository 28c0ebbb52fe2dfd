"""Reads the settings of the ini file and of the command line."""

import ast
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest
from iniconfig import IniConfig

from ampcheck.cases.layers import Layers
from ampcheck.cases.settings import combine, read_layer
from ampcheck.cases.values import spelling, trimmed
from ampcheck.errors import InputError
from ampcheck.plugin.options import INI_PREFIX, VIRTUAL_GPU, given

_FILES = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_FLAGS = {
    "profiles": "--ampcheck-profile",
    "modes": "--ampcheck-mode",
    "steps": "--ampcheck-steps",
    "against": "--ampcheck-against",
    "seed": "--ampcheck-seed",
    "full_size_args": "--ampcheck-full-size-args",
}


def layers_of(config: pytest.Config) -> Layers:
    return Layers(
        ini=_ini_layer(config, config.getoption("override_ini")),
        command_line=_command_line_layer(config),
        require_gpu=config.getoption("--ampcheck-require-gpu"),
    )


def session_gpu_count(config: pytest.Config) -> int:
    """The `ampcheck_gpus` setting. It can be read before conftest.py is imported."""
    return combine(_ini_layer(config, config.known_args_namespace.override_ini)).gpus


def _command_line_layer(config: pytest.Config) -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for name, flag in _FLAGS.items():
        if values := given(config, flag):
            value = ",".join(values) if name in ("profiles", "modes") else values[-1]
            layer |= read_layer({name: value}, flag, config.invocation_params.dir)
    return layer


def _ini_layer(config: pytest.Config, override_ini: list[str] | None) -> dict[str, Any]:
    path = config.inipath
    _refuse_own_section([config.rootpath, config.invocation_params.dir], path)
    overrides = dict(text.partition("=")[::2] for text in override_ini or ())
    from_file = _our_layer(_ini_file(path), path.name, path.parent) if path else {}
    return from_file | _our_layer(overrides, "-o", config.invocation_params.dir)


def _refuse_own_section(folders: list[Path], chosen: Path | None) -> None:
    """Refuses an `[ampcheck]` section, whose settings would otherwise be ignored in silence.

    All the usual files are searched, since pytest may not have chosen the one that has it.
    """
    for path in filter(None, [chosen, *(folder / name for folder in folders for name in _FILES)]):
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
        if section := re.search(r"^\[\s*(tool[.:])?ampcheck\b.*\]", text, re.M | re.I):
            raise InputError(
                f"{section[0]} in {path.name} is not read. Put the settings among pytest's own, "
                f"with the prefix {INI_PREFIX}."
            )


def _our_layer(options: Mapping[str, Any], where: str, folder: Path) -> dict[str, Any]:
    ours = {k: _value(k, v) for k, v in options.items() if spelling(k).startswith("ampcheck")}
    ours.pop(VIRTUAL_GPU, None)  # It belongs to the session, and is no setting of a case.
    return read_layer(ours, where, folder, INI_PREFIX)


def _ini_file(path: Path) -> Mapping[str, Any]:
    """Parses the ini file again, since `getini` hides misspelt names and takes no TOML table."""
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".toml":
        sections = IniConfig(path, data=text).sections
        return sections.get("tool:pytest" if path.suffix == ".cfg" else "pytest", {})
    document = tomllib.loads(text)
    table = document.get("pytest") or document.get("tool", {}).get("pytest", {})
    return table.get("ini_options", table)


def _value(key: str, value: Any) -> Any:
    """Parses an ini value. An empty one is unset, and a dict or a list is written as in Python."""
    if not isinstance(value, str):
        return value
    is_prose = spelling(key).endswith("ignore")  # A reason may well say "see bug #12".
    text = trimmed(value if is_prose else re.sub(r"(^|\s)[#;].*", "", value))
    try:
        return ast.literal_eval(text) if text.startswith(("{", "[")) else text or None
    except (ValueError, SyntaxError, TypeError):
        return text
