"""Finds the files that the user named, without importing any of them."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path

from ampcheck.cases.launchers import launcher_of, read_launch
from ampcheck.cases.source import ScriptSource
from ampcheck.errors import InputError, nearest
from ampcheck.installed import inside_packages

_MODEL_WORDS = re.compile(rb"\b(make_model|make_data|AMPCHECK)\b|\bCase\s*\(")
_NOT_MODELS = re.compile(r"test_.*|.*_test|conftest|noxfile|setup|__main__")
_NOT_SEARCHED = re.compile(r"\..*|__pycache__|node_modules|site-packages|build|dist")


def locate(name: str, folders: Sequence[Path]) -> Path:
    """Returns the file or folder that a path or a dotted name refers to, trying each folder."""
    if not name.strip():
        raise InputError("The model module's name is empty. Give a dotted name, file or folder.")
    for folder in folders:
        path = folder / os.path.expanduser(name)
        with_suffix = Path(f"{path}.py")
        # As in an import, model.py is preferred to a plain folder `model`, which may hold weights.
        is_module = os.path.isfile(with_suffix) and not os.path.isfile(path / "__init__.py")
        if is_module and not name.endswith(("/", os.sep)):
            path = with_suffix
        if os.path.exists(path):
            return Path(os.path.abspath(path))
    found = _importable(name, folders)
    if found is None:
        raise _missing("model module", name, folders[0])
    return found


def model_files(folder: Path) -> Iterator[Path]:
    """Yields the files under `folder` that may be model modules, in a stable order."""
    for parent, children, files in os.walk(folder):
        children[:] = sorted(child for child in children if _is_searched(Path(parent, child)))
        for path in (Path(parent, file) for file in sorted(files)):
            is_candidate = path.suffix == ".py" and not _NOT_MODELS.fullmatch(path.stem)
            if is_candidate and not path.name.startswith(".") and mentions_a_model(path):
                yield path


def mentions_a_model(path: Path) -> bool:
    """Whether the file looks like a model module.

    This searches its text, because importing a training script would start its training.
    """
    try:
        return bool(_MODEL_WORDS.search(path.read_bytes()))
    except OSError:
        return True  # Loading the file will tell the user why it cannot be read.


def locate_script(command: str | list[str], folder: Path) -> ScriptSource:
    """Finds the script of a command such as "train.py --lr 3e-4", "-m package.train" or "litgpt".

    Variables may stand before it, and then "python" or a launcher.
    """
    words = split_command(command) if isinstance(command, str) else command
    variables, rest = _without_python(words)
    launch = read_launch(rest)
    variables |= launch.variables
    source = _script(launch.script, command if isinstance(command, str) else "", folder)
    if not (variables or source.stub) and len(launch.script) == len(rest):
        return source
    return replace(
        source,
        command=tuple(words),
        variables=tuple(variables.items()),
        ranks=launch.ranks,
        rank_option=launch.rank_option,
    )


def starts_ranks(words: list[str]) -> bool:
    """Whether this is the command of a launcher."""
    return launcher_of(_without_python(words)[1]) is not None


def script_of_id(path: Path, case_name: str | None, folder: Path) -> ScriptSource:
    """A test's id names the script's arguments or, if more stood before it, the whole command."""
    words = split_command(case_name or "")
    with suppress(InputError):
        source = locate_script(case_name or "", folder)
        if source.command and source.path == path:
            return source
    return ScriptSource(path=path, arguments=tuple(words))


def _without_python(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the variables that a command sets, and its words after the interpreter."""
    variables = {}
    while words and (assignment := re.fullmatch(r"([A-Z_][A-Z0-9_]*)=(.*)", words[0])):
        variables[assignment[1]], words = assignment[2], words[1:]
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # The profile chooses the GPUs.
    if words and re.fullmatch(r"python[\d.]*(\.exe)?", Path(words[0]).name):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    return variables, words


def _script(words: list[str], command: str, folder: Path) -> ScriptSource:
    if not words or words == ["-m"]:
        raise InputError(f'{command!r} names no script. Write it like "train.py --lr 3e-4".')
    if words[0] == "-m":
        return _module_script(words[1], tuple(words[2:]), folder)
    path = folder / os.path.expanduser(words[0])
    if os.path.isfile(path) and path.suffix != ".py" and (source := _console_script(path)):
        return replace(source, arguments=tuple(words[1:]))
    if os.path.isfile(path):
        typed = os.path.expanduser(words[0])
        return ScriptSource(
            path=Path(os.path.abspath(path)), arguments=tuple(words[1:]), typed_path=typed
        )
    if (stub := shutil.which(words[0])) and (source := _console_script(Path(stub))):
        return replace(source, arguments=tuple(words[1:]))
    if os.path.isfile(folder / command):  # A path with spaces, quoted only for the shell.
        return ScriptSource(path=Path(os.path.abspath(folder / command)))
    raise _missing("script", words[0], folder)


def _console_script(stub: Path) -> ScriptSource | None:
    """Returns the module whose function an installed command calls, if the command is of that kind.

    Installers write `from package.module import main`, and then `sys.exit(main())`.
    """
    text = stub.read_bytes().decode(errors="replace")
    found = re.search(
        r"^from ([\w.]+) import (\w+)$.*sys\.exit\(\2[\w.]*\(\)\)\s*\Z", text, re.M | re.S
    )
    if not found or (path := _importable(found[1], [])) is None:
        return None
    path = path / "__init__.py" if path.is_dir() else path
    return ScriptSource(path=path, stub=stub.absolute(), package=_installed_package(path))


def _installed_package(path: Path) -> Path | None:
    inside = inside_packages(path)
    return Path(*path.parts[: -len(inside)], inside[0]) if inside else None


def split_command(command: str) -> list[str]:
    """Splits a command into words as a shell would, but keeps the backslashes on Windows."""
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise InputError(f"Cannot read the script's command {command!r}: {error}.") from None


def _module_script(module: str, arguments: tuple[str, ...], folder: Path) -> ScriptSource:
    path = _importable(module, [folder]) or _providing_package(module, folder)
    if path is None:
        raise _missing("script", module, folder)
    if path.is_dir():
        path /= "__main__.py"
        if not path.is_file():
            raise InputError(f"{module} is a package with no __main__.py. Name one of its modules.")
    return ScriptSource(
        path=path, arguments=arguments, module=module, package=_installed_package(path)
    )


def _providing_package(module: str, folder: Path) -> Path | None:
    """Returns the `__init__.py` of the module's package, if that finds its modules elsewhere."""
    package = _importable(module.rpartition(".")[0], [folder])
    if package is None or not (file := package / "__init__.py").is_file():
        return None
    return file if re.search(rb"\b(meta_path|__path__)\b", file.read_bytes()) else None


def _importable(name: str, folders: Sequence[Path]) -> Path | None:
    """Returns the path of a dotted name.

    It searches the folders itself, because `importlib.util.find_spec` would import the parent
    packages.
    """
    first, *rest = name.split(".")
    if not all(re.fullmatch(r"[\w-]+", part) for part in (first, *rest)):
        return None
    tops = [folder / first for folder in (*folders, *map(Path, sys.path))]
    for top in (*tops, *_installed(first)):
        path = Path(os.path.abspath(top.joinpath(*rest)))
        if os.path.isfile(path / "__init__.py"):
            return path
        for candidate in (Path(f"{path}.py"), path):
            if os.path.exists(candidate):
                return candidate
    return None


def _installed(name: str) -> Iterator[Path]:
    """Yields the paths that import hooks give for a name, since editable installs use hooks."""
    for finder in sys.meta_path:
        spec: ModuleSpec | None = getattr(finder, "find_spec", lambda *_: None)(name, None)
        if spec and spec.submodule_search_locations:
            yield from map(Path, spec.submodule_search_locations)
        elif spec and spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).with_suffix("")


def _is_searched(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not is_environment and not _NOT_SEARCHED.fullmatch(folder.name)


def _missing(kind: str, name: str, folder: Path) -> InputError:
    is_path = name.endswith(".py") or "/" in name or os.sep in name
    parts = Path(name).parts if is_path else tuple(name.split("."))
    guess = _nearest_parts(parts, folder, keep_suffix=name.endswith(".py"))
    spelled = guess and (str(Path(*guess)) if is_path else ".".join(guess))
    hint = f" Did you mean {spelled!r}?" if spelled and spelled != name else ""
    places = f"in {folder}" if is_path else f"in {folder} or on sys.path"
    return InputError(f"Cannot find the {kind} {name!r} {places}.{hint}")


def _nearest_parts(parts: Sequence[str], folder: Path, keep_suffix: bool) -> list[str] | None:
    found = []
    for part in parts:
        if not os.path.exists(folder / part):
            entries = os.listdir(folder) if os.path.isdir(folder) else []
            stems = {e.removesuffix(".py"): e for e in entries if e.endswith(".py") or "." not in e}
            stem = nearest(part.removesuffix(".py"), stems)
            if stem is None:
                return None
            part = stems[stem] if keep_suffix else stem
        found.append(part)
        folder /= part
    return found
