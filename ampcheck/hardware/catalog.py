"""Finds profiles by name or path, and reads their TOML files."""

import os
import re
import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ampcheck.errors import InputError, unknown
from ampcheck.hardware.fields import GIB, check_complete, parse_fields
from ampcheck.hardware.profile import Profile

MAX_FILE_BYTES = 64 * 1024
MAX_EXTENDS = 8


def find_profile(name: str | os.PathLike[str]) -> Profile:
    """Returns the built-in profile with this name, or the profile in this TOML file.

    Common spellings such as "RTX 3090" are accepted. An unknown name or an invalid file raises
    `InputError`.
    """
    path = _locate(os.fspath(name), folder=Path())
    if path in _built_in_files().values():
        return _built_in(path.stem)
    return replace(_read_profile(path), file=str(path.absolute()))


def all_profiles() -> list[Profile]:
    """Returns the built-in profiles: `cpu` first, then the GPUs from oldest to newest."""
    profiles = map(_built_in, _built_in_files())
    return sorted(profiles, key=lambda p: (p.capability, p.fp32_tflops, p.name))


def spelling(name: str) -> str:
    """Normalizes a GPU's name by dropping its brand, case and punctuation.

    For example, "NVIDIA GeForce RTX 3090" becomes "rtx3090".
    """
    return re.sub(r"nvidia|geforce|tesla|[^a-z0-9]", "", name.lower())


@cache
def _built_in_files() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel carries the folder inside the package; a checkout has it beside the package.
    folder = package / "profiles"
    folder = folder if folder.is_dir() else package.parent / "profiles"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


@cache
def _built_in(name: str) -> Profile:
    return _read_profile(_built_in_files()[name])


def _locate(name: str, folder: Path, where: str = "") -> Path:
    name = name.strip()
    if name.lower().endswith(".toml") or "/" in name or os.sep in name:
        return folder / os.path.expanduser(name)
    files = _built_in_files()
    for known, path in files.items():
        if spelling(known) == spelling(name):
            return path
    for known, path in files.items():
        if spelling(_built_in(known).device_name) == spelling(name):
            return path
    raise unknown("profile", name, files, where)


def _read_profile(path: Path) -> Profile:
    values = _read_with_parents(path, children=())
    check_complete(values, path)
    name = re.sub(r"\W+", "_", path.stem.strip().lower())
    values.setdefault("device_name", name)
    is_cpu = values.get("device") == "cpu"
    gib = values.pop("memory_gib", None)
    memory = _host_memory() if gib is None else round(gib * GIB)
    return Profile(name=name, memory_bytes=memory, real=is_cpu, **values)


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    chain = " -> ".join(file.name for file in (*children, path))
    if os.path.realpath(path) in map(os.path.realpath, children):
        raise InputError(f"{children[0]}: the field 'extends' forms a cycle: {chain}.")
    if len(children) > MAX_EXTENDS:
        raise InputError(f"{children[0]}: the field 'extends' nests over {MAX_EXTENDS} deep.")
    where = f"the field 'extends' of {children[-1]}" if children else ""
    values = parse_fields(_read_table(path, where), path)
    if "extends" not in values:
        return values
    parent = _locate(values.pop("extends"), path.parent, f"the field 'extends' of {path}")
    inherited = _read_with_parents(parent, (*children, path))
    sources = dict.fromkeys(values.get("sources", ()) + inherited.get("sources", ()))
    return inherited | values | {"sources": tuple(sources)}


def _read_table(path: Path, where: str) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise InputError(f"There is no profile file {path}{f', named in {where}' * bool(where)}.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than a profile may be ({MAX_FILE_BYTES:,} bytes).")
        # Notepad and PowerShell save UTF-16, or UTF-8 with a byte-order mark.
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(data.decode(encoding))
    except RecursionError:
        raise InputError(f"{path} nests its values too deeply to be a profile.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}.") from None


def _host_memory() -> int:
    """Returns the host's RAM in bytes, or 0 if the operating system does not report it."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 0
