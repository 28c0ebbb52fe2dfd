"""Imports a model module and reads the cases that it defines."""

import importlib
import inspect
import multiprocessing
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ampcheck.cases.case import Case
from ampcheck.cases.source import CaseSource, LiveSource, ModuleSource
from ampcheck.errors import InputError, nearest
from ampcheck.hooks.isolation import isolated
from ampcheck.hooks.sites import call_user, site_of_error
from ampcheck.integrations.stand_ins.packages import library_named_in, provide
from ampcheck.virtual.gpu import active_gpu, virtual_gpu

_PREFIX = "_ampcheck_"
_ARGUMENTS = {
    "make_model": (),
    "make_data": (),
    "compute_loss": ("model", "batch"),
    "train_step": ("model", "batch", "optimizer", "scaler"),
    "compute_outputs": ("model", "batch"),
    "make_optimizer": ("model",),
    "make_scaler": (),
    "save_state": ("model", "optimizer", "scaler"),
    "load_state": ("state", "model", "optimizer", "scaler"),
}
STAND_INS: dict[Path, list[str]] = defaultdict(list)
"""For each file, the compiled libraries without which it has failed on a virtual GPU."""


class NotAModelModule(InputError):
    """Raised for a Python file that defines nothing for ampcheck to check."""


def find_cases(path: Path) -> list[tuple[ModuleSource, Mapping[str, Any]]]:
    """Imports a file and returns each case in it, with its settings as the user wrote them."""
    path = path.absolute()
    with isolated(0):
        module = _execute_anywhere(path)
    shared = getattr(module, "AMPCHECK", {})
    found = []
    for name, case in _cases_in(module, path).items():
        mergeable = isinstance(shared, Mapping) and isinstance(case.AMPCHECK, Mapping)
        settings = {**shared, **case.AMPCHECK} if mergeable else case.AMPCHECK or shared
        found.append((ModuleSource(path=path, case_name=name, functions=case.functions), settings))
    return found


def load_case(source: CaseSource) -> Case:
    """Returns the case, executing its file again if it has one.

    This way no run inherits another's module-level counters, scalers or `device`.
    """
    if isinstance(source, LiveSource):
        return source.case
    cases = _cases_in(_execute(source.path), source.path)
    if source.case_name not in cases:
        raise NotAModelModule(f"{source.path.name} does not define the case {source.name}.")
    return cases[source.case_name]


def _execute_anywhere(path: Path) -> ModuleType:
    """Executes a file outside a run.

    Without a GPU it uses a virtual one, as imports may use CUDA.
    """
    with nullcontext() if torch.cuda.is_available() else virtual_gpu("a100"):
        return _execute(path)


def _execute(path: Path) -> ModuleType:
    """Executes a file. On a virtual GPU, it provides the compiled libraries that it must import."""
    if (gpu := active_gpu()) is None:
        return _execute_once(path)
    provide(gpu.patches, STAND_INS[path])
    try:
        return _execute_once(path)
    except InputError as error:
        is_of_an_import = isinstance(error.__cause__, ImportError)
        if not (
            is_of_an_import and (name := library_named_in([str(error.__cause__)], STAND_INS[path]))
        ):
            raise
    STAND_INS[path].append(name)
    return _execute(path)


def _execute_once(path: Path) -> ModuleType:
    root, name = _import_name(path)
    try:
        if str(root) in sys.path:
            sys.path.remove(str(root))
        sys.path.insert(0, str(root))
        _forget_namesakes(root)
        if package := name.rpartition(".")[0]:
            importlib.import_module(package)
        spec = spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = module_from_spec(spec)
        # Compile the source directly, so that no .pyc file is read or written.
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
        with _start_method_unset():
            call_user(exec, code, vars(module))
        ForkingPickler.reducer_override = _reduce_for_worker  # type: ignore[method-assign]
    except KeyboardInterrupt:
        raise
    # This catches pytest.importorskip too, since a skip would leave the file unchecked.
    except BaseException as error:
        sys.modules.pop(name, None)
        site = site_of_error(error)
        where = f" (at {site})" if site.file else ""
        raise InputError(
            f"Cannot import {path.name}: {type(error).__name__}: {error}{where}"
        ) from error
    return module


@contextmanager
def _start_method_unset() -> Iterator[None]:
    """Lets the module call `set_start_method` again, which a process may normally do only once."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        chosen = multiprocessing.get_start_method(allow_none=True)
        multiprocessing.set_start_method(chosen or before, force=True)


def _reduce_for_worker(pickler: Any, value: Any) -> Any:
    """Pickles a model module's classes and functions by file path, for spawned loader workers.

    Such a worker cannot import the module by its generated name.
    """
    is_named = inspect.isclass(value) or inspect.isfunction(value)
    if is_named and _PREFIX in (value.__module__ or "") and "<" not in value.__qualname__:
        path = Path(sys.modules[value.__module__].__file__ or "")
        return _defined_in, (path, value.__qualname__)
    return NotImplemented


def _defined_in(path: Path, name: str) -> Any:
    return attrgetter(name)(sys.modules.get(_import_name(path)[1]) or _execute_anywhere(path))


_roots: set[Path] = set()


def _forget_namesakes(root: Path) -> None:
    """Unloads modules from other models' folders that have the same name as one in `root`.

    Two folders may each have a `layers.py`, and each model must import its own.
    """
    _roots.add(root)
    if len(_roots) == 1:
        return
    here = {module.name for module in pkgutil.iter_modules([str(root)])}
    for name in [name for name in sys.modules if name.partition(".")[0] in here]:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        depth = name.count(".") + (file.name == "__init__.py")
        if len(file.parents) > depth and file.parents[depth] in _roots - {root}:
            del sys.modules[name]


def _import_name(path: Path) -> tuple[Path, str]:
    """Returns the folder to import from, and a unique module name inside the file's package."""
    root = path.parent
    packages: list[str] = []
    while (root / "__init__.py").exists() and root.name.isidentifier():
        packages.insert(0, root.name)
        root = root.parent
    return root, ".".join([*packages, f"{_PREFIX}{sha256(bytes(path)).hexdigest()[:12]}"])


def _cases_in(module: ModuleType, path: Path) -> dict[str | None, Case]:
    names = vars(module)
    listed = [
        item
        for value in names.values()
        for item in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(item, Case)
    ]
    cases: dict[str | None, Case] = {}
    for case in listed or [_module_as_case(names, path)]:
        if cases.setdefault(case.name if listed else None, case) is not case:
            raise InputError(f"{path.name} has two cases named {case.name!r}. Rename one.")
        check_functions(case, path.name)
    return cases


def _module_as_case(names: dict[str, Any], path: Path) -> Case:
    known = [field.name for field in fields(Case) if field.name != "name"]
    missing = [name for name in known if name not in names]
    for name in missing:
        if typo := _misspelling_of(name, names, known):
            raise InputError(f"{path.name} defines {typo!r}. Did you mean {name!r}?")
    for name in ("make_model", "make_data"):
        if name in missing:
            kind = NotAModelModule if name == "make_model" else InputError
            guess = nearest(name, [each for each in names if each not in known], cutoff=0.7)
            hint = f" The nearest name in it is {guess!r}." if guess else ""
            raise kind(f"{path.name} has no {name}(), which a model module needs.{hint}")
    return Case(name=path.stem, **{name: names[name] for name in known if name in names})


def _misspelling_of(name: str, names: dict[str, Any], known: list[str]) -> str | None:
    """Returns a name in the file that looks like a typo of `name`, if any.

    Names that the file uses are ignored, since a helper with a similar name is not a mistake.
    """
    used = {
        word
        for value in names.values()
        if inspect.isfunction(value)
        for word in _words(value.__code__)
    }
    candidates = [
        each
        for each, value in names.items()
        if each not in known
        and each not in used
        and (isinstance(value, dict) if name == "AMPCHECK" else inspect.isfunction(value))
    ]
    return nearest(name, candidates, cutoff=0.87)


def _words(code: Any) -> set[str]:
    inner = (_words(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


def check_functions(case: Case, where: str) -> None:
    """Raises `InputError` if a case's functions do not accept the arguments they will be given."""
    if (case.save_state is None) != (case.load_state is None):
        raise InputError(f"{where} needs both save_state and load_state, or neither.")
    for name, arguments in _ARGUMENTS.items():
        function = getattr(case, name)
        try:
            if function is not None or name in ("make_model", "make_data"):
                inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise InputError(
                f"In {where}, {name} must be callable as {name}({', '.join(arguments)}): {error}."
            ) from None
        except ValueError:
            pass  # A built-in has no signature to check.
