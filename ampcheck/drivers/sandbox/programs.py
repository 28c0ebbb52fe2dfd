"""Tells which subprocesses are safe to start where the kernel cannot confine them.

They are compilers, and queries that are known only to read.
"""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from itertools import pairwise
from traceback import walk_stack

from ampcheck.drivers.sandbox.policy import Policy

_ANYTHING = ".*"
_GIT_READS = (
    "rev-parse|rev-list|describe|log|show|show-ref|status|diff|diff-index|ls-files|cat-file"
    "|name-rev|merge-base"
)
_QUERIES = {
    # --dirty refreshes the index.
    "git": rf"(-C \S+ |--no-pager )*(--version|version|({_GIT_READS})(?!.* --(output|dirty))( .*)?"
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


def is_safe(command: str | Sequence[str], folder: str, policy: Policy) -> bool:
    """Whether the command, started in `folder`, leaves the user's files and the network alone.

    A string is a shell's command line.
    """
    callers = (f"{frame.f_globals.get('__name__')}." for frame, _ in walk_stack(sys._getframe()))
    if any(caller.startswith(_COMPILING_PACKAGES) for caller in callers):
        return True
    command = _without_shell(command)
    commands = _simple_commands(command) if isinstance(command, str) else [command]
    return bool(commands) and all(_is_safe_program(each, folder, policy) for each in commands)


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
        return name in _QUERIES and re.fullmatch(_QUERIES[name], " ".join(arguments)) is not None
    outputs = [path for option, path in pairwise(arguments) if option == "-o"]
    paths = [os.path.realpath(os.path.join(folder, path)) for path in outputs]
    is_query = all(argument.startswith("-") and argument[:2] != "-o" for argument in arguments)
    return is_query or (bool(paths) and all(map(policy.allows_change, paths)))


def _name_of(words: Sequence[str]) -> str:
    return os.path.basename(words[0]).removesuffix(".exe") if words else ""
