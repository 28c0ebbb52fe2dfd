"""The functions through which Python and the common native libraries reach files."""

import builtins
import glob
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib import import_module
from itertools import product
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from ampcheck.drivers.sandbox import rules, sqlite
from ampcheck.drivers.sandbox.imports import redirect_imports
from ampcheck.drivers.sandbox.redirection import Redirected, Rule, set_attribute, working_folder


class EntryPoints(NamedTuple):
    """Functions of one module that treat their path alike. Any of them may be missing."""

    names: str
    """Separated by spaces. A method's name follows that of its class, with a dot."""
    rule: Rule
    keyword: str = "path"
    position: int = 0
    """Where the path stands among the arguments. A method's `self` counts."""


_ENTRY_POINTS = {
    "builtins": [EntryPoints("open", rules.open_file, "file")],
    "io": [EntryPoints("open_code", rules.read), EntryPoints("FileIO", rules.open_file, "file")],
    "os": [
        EntryPoints("stat statvfs access listxattr getxattr chdir", rules.read),
        EntryPoints("lstat readlink", rules.read_link),
        EntryPoints("chmod chown chflags utime truncate setxattr removexattr", rules.change),
        EntryPoints("fchmod fchown", rules.change, "fd"),
        EntryPoints("lchmod lchown lchflags", rules.change_link),
        EntryPoints("mkdir mkfifo mknod", rules.create),
        EntryPoints("symlink", rules.create, "dst", 1),
        EntryPoints("open", rules.open_raw),
        EntryPoints("listdir", rules.list_folder),
        EntryPoints("scandir", rules.scan_folder),
        EntryPoints("remove unlink", rules.remove),
        EntryPoints("rmdir", rules.remove_empty),
        EntryPoints("rename replace", rules.move, "src"),
        EntryPoints("link", rules.link, "src"),
    ],
    "shutil": [EntryPoints("rmtree", rules.remove)],
    # The rest open their files outside Python.
    "sqlite3.dbapi2": [EntryPoints("connect", sqlite.connect, "database")],
    "torch": [
        EntryPoints("PyTorchFileWriter.__init__", rules.write, "file_name", 1),
        EntryPoints("PyTorchFileReader.__init__", rules.load, "file_name", 1),
        EntryPoints("autograd.profiler.profile.export_chrome_trace", rules.write, "path", 1),
        EntryPoints("from_file UntypedStorage.from_file", rules.map_file, "filename"),
        EntryPoints("jit.load", rules.load, "f"),
        EntryPoints("jit.ScriptModule.save jit.RecursiveScriptModule.save", rules.write, "f", 1),
        EntryPoints("jit.ScriptFunction.save", rules.write, "filename", 1),
    ],
    "safetensors": [
        EntryPoints("serialize_file", rules.write, "filename", 1),
        EntryPoints("safe_open", rules.load, "filename"),
    ],
    "tokenizers": [
        EntryPoints("Tokenizer.save", rules.write, "path", 1),
        EntryPoints("Tokenizer.from_file", rules.read),
    ],
    "h5py": [
        EntryPoints("File.__init__", rules.open_natively, "name", 1),
        EntryPoints("is_hdf5", rules.read, "fname"),
    ],
    "lmdb": [
        EntryPoints("Environment.copy", rules.write, "path", 1),
        EntryPoints("open Environment", rules.open_lmdb),
    ],
    "cv2": [
        EntryPoints("VideoWriter.open", rules.write_image, "filename", 1),
        EntryPoints("VideoCapture.open", rules.read, "filename", 1),
        EntryPoints("FileStorage.open", rules.open_storage, "filename", 1),
        EntryPoints("writeOpticalFlow", rules.write_image),
        EntryPoints("readOpticalFlow", rules.read),
        EntryPoints("imwriteanimation imwriteWithMetadata", rules.write_image, "filename"),
        EntryPoints("imreadanimation imreadWithMetadata", rules.read, "filename"),
        EntryPoints("haveImageReader imcount", rules.read, "filename"),
        EntryPoints("imwrite imwritemulti VideoWriter", rules.write_image, "filename"),
        EntryPoints("imread imreadmulti VideoCapture", rules.read, "filename"),
        EntryPoints("FileStorage", rules.open_storage, "filename"),
    ],
    # Its other readers and writers go through a file system, for which see `_redirect_arrow`.
    "pyarrow": [
        EntryPoints("lib._stringify_path", rules.read_from_home),  # Each native reader calls it.
        EntryPoints("OSFile memory_map", rules.open_natively),
        EntryPoints("create_memory_map", rules.write),
        EntryPoints("output_stream", rules.write, "source"),
        EntryPoints("RecordBatchFileWriter.__init__", rules.write, "sink", 1),
        EntryPoints("RecordBatchStreamWriter.__init__", rules.write, "sink", 1),
    ],
    "pyarrow.csv": [
        EntryPoints("write_csv", rules.write, "output_file", 1),
        EntryPoints("CSVWriter", rules.write, "sink"),
    ],
    "pyarrow.feather": [EntryPoints("write_feather", rules.write, "dest", 1)],
    "pyarrow.orc": [EntryPoints("ORCWriter.__init__", rules.write, "where", 1)],
    "pyarrow._parquet": [EntryPoints("FileMetaData.write_metadata_file", rules.write, "where", 1)],
}
if sys.platform == "win32":  # From Python 3.12 these do not go through os.stat there.
    _ENTRY_POINTS["ntpath"] = [
        EntryPoints("exists isdir isfile", rules.read),
        EntryPoints("lexists islink", rules.read_link),
    ]


def redirect_entry_points() -> None:
    """Redirects them for the rest of this process's life, each library's once it is imported."""
    replacements: dict[int, Any] = {}
    for name, entry_points in _ENTRY_POINTS.items():
        register_post_import_hook(partial(_redirect, entry_points, replacements), name)
    register_post_import_hook(_redirect_numpy, "numpy.lib._datasource")
    register_post_import_hook(_redirect_arrow, "pyarrow.fs")
    register_post_import_hook(_redirect_statements, "sqlite3.dbapi2")
    redirect_imports()
    for original in os.getcwd, os.getcwdb:
        replacements[id(original)] = working_folder(original)
    if sys.platform == "win32":  # Without it, shutil.copy2 opens its files in Python.
        vars(import_module("_winapi")).pop("CopyFile2", None)
    _rebind(replacements)


def _redirect(table: list[EntryPoints], replacements: dict[int, Any], module: ModuleType) -> None:
    for entry in table:
        for owner, name in _places(module, entry.names):
            original = getattr(owner, name)
            if isinstance(original, Redirected) or isinstance(owner, Redirected):
                continue  # OpenCV imports itself a second time, as its native module.
            redirected: Any = Redirected(original, entry.rule, entry.position, entry.keyword)
            if inspect.isclass(owner) and entry.position:
                redirected = _as_method(redirected)
            replacements[id(original)] = redirected
            set_attribute(owner, name, redirected)


def _places(module: ModuleType, names: str) -> Iterator[tuple[Any, str]]:
    for dotted in names.split():
        path, _, name = dotted.rpartition(".")
        try:
            attrgetter(dotted)(module)
        except AttributeError:
            continue
        yield attrgetter(path)(module) if path else module, name


def _as_method(redirected: Redirected) -> Callable[..., Any]:
    @wraps(redirected, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        return redirected(*args, **kwargs)

    return method


def _rebind(replacements: dict[int, Any]) -> None:
    """`from os import remove` has bound the original in many a module."""
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {}) if name not in ("posix", "nt", "_io") else {}
        for key, value in list(names.items()):
            if id(value) in replacements:
                names[key] = replacements[id(value)]
    # `shutil` looks a function up here, and does nothing with a link if it is missing.
    for function in list(os.supports_follow_symlinks):
        os.supports_follow_symlinks.add(replacements.get(id(function), function))
    # A temporary file's closer has `os.unlink` as the default of an argument.
    for method in filter(inspect.isfunction, vars(vars(tempfile)["_TemporaryFileCloser"]).values()):
        method.__defaults__ = tuple(replacements.get(id(d), d) for d in method.__defaults__ or ())
    # Python 3.13 binds os.scandir and os.lstat in the class behind Path.glob.
    for kind in filter(inspect.isclass, vars(glob).values()):
        for key, value in list(vars(kind).items()):
            if isinstance(value, staticmethod) and id(value.__func__) in replacements:
                setattr(kind, key, replacements[id(value.__func__)])


def _redirect_numpy(datasource: ModuleType) -> None:
    """`loadtxt` and `savetxt` take Python's `open` from a table that was filled at import."""
    vars(vars(datasource)["_file_openers"])["_file_openers"][None] = builtins.open


def _redirect_arrow(file_systems: ModuleType) -> None:
    import_module("ampcheck.drivers.sandbox.arrow")


def _redirect_statements(module: ModuleType) -> None:
    for owner, name in product((module.Connection, module.Cursor), ("execute", "executescript")):
        set_attribute(owner, name, _wrapped(getattr(owner, name), sqlite.execute))


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(*args: Any) -> Any:
        return wrapper(original, *args)

    return method
