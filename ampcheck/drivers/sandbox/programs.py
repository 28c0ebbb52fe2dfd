"""Tells which subprocesses are safe to start where the kernel cannot confine them.

They are compilers, and queries that are known only to read.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from traceback import walk_stack
from typing import Any

from ampcheck.drivers.sandbox.policy import Policy

_ANYTHING = ".*"
GIT_READS = (
    *("rev-parse", "rev-list", "describe", "log", "show", "show-ref", "status", "diff"),
    *("diff-index", "ls-files", "cat-file", "name-rev", "merge-base"),
)
_QUERIES = {
    "git": r"(-C \S+ |--no-pager )*(--version|version"
    rf"|({'|'.join(GIT_READS)})(?!.* --output)( .*)?"
    r"|branch( (--show-current|-[avr]+))*|remote( -v| get-url \S+)?|config --get \S+"
    r"|symbolic-ref( -\S+)* HEAD)",
    "nvidia-smi": r"((-L|-q|-x|--list-gpus|topo -m|(-i|-d|--id|--format|--query[\w-]*)[= ]\S+) ?)*",
    "ldconfig": "-p",
    "sysctl": r"(-n )?[\w.]+",
    "hostname": "(-[fIis])?",
    "date": r"(\+.*)?",
    **dict.fromkeys(["uname", "lscpu", "nproc", "whoami", "which", "ver", "sw_vers"], _ANYTHING),
    **dict.fromkeys(["cat", "df", "echo", "free", "grep", "head", "ls", "ps", "wc"], _ANYTHING),
}
"""For each program, the arguments with which it changes nothing."""
_COMPILERS = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang(\+\+)?|nvcc|hipcc|ptxas)(-[\d.]+)?")
_COMPILING_PACKAGES = ("torch._inductor.", "torch.utils.cpp_extension.", "triton.", "cupy.")
"""What these start is a compiler, a build tool or a worker of theirs, and writes to their cache."""
_SEPARATORS = ("|", "||", "&&", ";")
_DISCARDED_OUTPUT = r"\s[12&]?>\s*(/dev/null|&[12])"
_index_is_a_copy = ContextVar("index_is_a_copy", default=False)


def is_safe(command: str | Sequence[str], folder: str, policy: Policy) -> bool:
    """Whether the command, started in `folder`, leaves the user's files and the network alone.

    A string is a shell's command line.
    """
    callers = (f"{frame.f_globals.get('__name__')}." for frame, _ in walk_stack(sys._getframe()))
    if any(caller.startswith(_COMPILING_PACKAGES) for caller in callers):
        return True
    commands = _commands_in(command)
    if any(map(refreshes_the_index, commands)) and not _index_is_a_copy.get():
        return False
    return bool(commands) and all(_is_safe_program(each, folder, policy) for each in commands)


def git_queries(command: str | Sequence[str]) -> list[Sequence[str]]:
    """Returns the git commands in it, provided that it consists only of queries."""
    commands = _commands_in(command)
    if not all(map(_is_query, commands)):
        return []
    return [words for words in commands if _name_of(words) == "git"]


def refreshes_the_index(words: Sequence[str]) -> bool:
    """Whether it is one of the git queries that save the times of files in `.git/index`."""
    is_refreshing = re.compile("diff|status|--(dirty|broken).*").fullmatch
    return _name_of(words) == "git" and any(map(is_refreshing, words))


@contextmanager
def index_is_a_copy(is_a_copy: bool) -> Iterator[None]:
    """Tells `is_safe` whether the queries that start in this block get a copy of git's index."""
    token = _index_is_a_copy.set(is_a_copy)
    try:
        yield
    finally:
        _index_is_a_copy.reset(token)


def as_text(command: Any) -> str | list[str]:
    """Decodes a command line, or each of a command's words."""
    if isinstance(command, str | bytes | os.PathLike):
        return os.fsdecode(command)
    return [os.fsdecode(word) for word in command]


def arguments_in(command: str | Sequence[str]) -> list[str]:
    """Returns the words that may be paths, also those in options such as `--input=a.txt`."""
    command = _without_shell(command)
    if isinstance(command, str):
        command = re.findall(r"[^\s'\"<>|&;()]+", command)
    return [word.rpartition("=")[2] for word in command]


def _commands_in(command: str | Sequence[str]) -> list[Sequence[str]]:
    command = _without_shell(command)
    return _simple_commands(command) if isinstance(command, str) else [command]


def name_in(command: str | Sequence[str]) -> str:
    """Returns the name of the command's first program. Its arguments may hold secrets."""
    command = _without_shell(command)
    words = command.split() if isinstance(command, str) else command
    return _name_of([word for word in words if "=" not in word])


def _without_shell(command: str | Sequence[str]) -> str | Sequence[str]:
    """Returns the command line, if the command only hands one to a shell."""
    if not isinstance(command, str) and _name_of(command) == "sh" and command[1:2] == ["-c"]:
        return command[2]
    return command


def _simple_commands(line: str) -> list[Sequence[str]]:
    """Splits a line at its pipes. It returns nothing if the shell itself could write or expand."""
    line = re.sub(_DISCARDED_OUTPUT, "", line.strip())
    if re.search(r"[<>`$()\n]", line):
        return []
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in words:
            if word in _SEPARATORS:
                commands.append([])
            elif not word.strip("&|;"):
                return []
            else:
                commands[-1].append(word)
    except ValueError:  # A quote is never closed.
        return []
    return [*commands]


def _is_safe_program(words: Sequence[str], folder: str, policy: Policy) -> bool:
    name, arguments = _name_of(words), words[1:]
    if not _COMPILERS.fullmatch(name):
        return _is_query(words)
    outputs = [path for option, path in pairwise(arguments) if option == "-o"]
    paths = [os.path.realpath(os.path.join(folder, path)) for path in outputs]
    is_query = all(argument.startswith("-") and argument[:2] != "-o" for argument in arguments)
    return is_query or (bool(paths) and all(map(policy.allows_change, paths)))


def _is_query(words: Sequence[str]) -> bool:
    name = _name_of(words)
    return name in _QUERIES and re.fullmatch(_QUERIES[name], " ".join(words[1:])) is not None


def _name_of(words: Sequence[str]) -> str:
    return os.path.basename(words[0]).removesuffix(".exe") if words else ""
