"""Reads another revision of the user's repository, and changes nothing in that repository."""

import filecmp
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ampcheck.errors import InputError
from ampcheck.installed import is_installed

_FILE, _SUBMODULE = b"100644", b"160000"
_OWN_PACKAGE = Path(__file__).resolve().parents[1]


class Change(NamedTuple):
    """A tracked file that differs between the revision and the working tree."""

    path: Path
    """Where it is in the working tree, or was."""
    before: Path | None
    """A copy of it as it was at the revision, or None if it has been added since."""


@dataclass(frozen=True, kw_only=True)
class Revision:
    """A commit of the repository whose working tree is at `root`."""

    name: str
    """As the user typed it."""
    commit: str
    root: Path

    def lacks(self, path: Path) -> bool:
        """Whether this is a file of the project that the revision does not have."""
        path = path.resolve()
        if is_installed(path) or not path.is_relative_to(self.root):
            return False
        return not _git(self.root, "ls-tree", self.commit, "--", str(path))

    def export(self, folder: Path) -> list[Change]:
        """Copies the revision's version of each changed file into the empty `folder`."""
        index = {"GIT_INDEX_FILE": str(folder / "index")}  # The user's own is never written.
        changes, paths = [], []
        for number, (mode, blob, name) in enumerate(self._changed_entries()):
            path = self.root / os.fsdecode(name)
            if path.is_relative_to(_OWN_PACKAGE):
                continue
            if mode == _SUBMODULE:
                (inner := folder / str(number)).mkdir()
                changes += self._of_submodule(path, blob.decode()).export(inner)
            elif int(mode):
                paths.append(name)
                changes.append(Change(path, folder / "tree" / os.fsdecode(name)))
            else:
                changes.append(Change(path, None))
        _git(self.root, "-c", "core.splitIndex=false", "read-tree", self.commit, variables=index)
        options = "--ignore-skip-worktree-bits", f"--prefix={folder}/tree/", "-z", "--stdin"
        _git(self.root, "checkout-index", *options, given=b"\0".join(paths), variables=index)
        return [change for change in changes if not _is_unchanged(change)]

    def _changed_entries(self) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Yields each entry's mode and object at the revision, and its name."""
        # Unlike `git diff`, this never refreshes the index. So it may list a file that was touched.
        words = _git(self.root, "diff-index", "-z", "--no-renames", self.commit, "--").split(b"\0")
        for entry, name in zip(words[::2], words[1::2], strict=False):
            mode, _, blob, *_ = entry.removeprefix(b":").split()
            yield mode, blob, name
        # git does not look at a file that is marked `assume-unchanged` or `skip-worktree`.
        for entry in _git(self.root, "ls-files", "-v", "-z").split(b"\0"):
            is_marked, name = entry[:1].islower() or entry[:1] == b"S", entry[2:]
            if is_marked and name not in words and (self.root / os.fsdecode(name)).is_file():
                yield _FILE, b"", name

    def _of_submodule(self, path: Path, commit: str) -> "Revision":
        if not (path / ".git").exists() or not _commit_of(commit, path):
            raise InputError(
                f"At {self.name}, the submodule {path.name} is at commit {commit[:10]}, which this "
                f"clone lacks. Fetch it: git -C {path} fetch origin {commit}"
            )
        return Revision(name=self.name, commit=commit, root=path)


def find_revision(name: str, file: Path) -> Revision:
    """Finds the revision in the repository of a case's file, or else of the working folder."""
    if shutil.which("git") is None:
        raise InputError(f"To compare with {name}, ampcheck needs git. Install it.")
    file = file.resolve()
    own = [] if is_installed(file) else [file if file.is_dir() else file.parent]
    problem = ""
    for folder in *own, Path.cwd():
        try:
            root = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").rstrip(b"\n")))
            break
        except InputError as error:
            problem = problem or str(error)
    else:
        raise InputError(
            f"Cannot compare with {name}, because {file.name} is in no git repository that can be "
            f"read. Check a clone of your project, or leave out `against`. {problem}"
        )
    if commit := _commit_of(name, root):
        return Revision(name=name, commit=commit, root=root.resolve())
    raise InputError(f"The repository {root} has no revision {name!r}. {_how_to_get(name, root)}")


def _how_to_get(name: str, root: Path) -> str:
    if _commit_of(f"origin/{name}", root):
        return f"Did you mean 'origin/{name}'?"
    if _git(root, "rev-parse", "--is-shallow-repository").strip() == b"true":
        return (
            "It is a shallow clone. Run `git fetch --unshallow`, or on GitHub give "
            "actions/checkout `fetch-depth: 0`."
        )
    return "Name a branch, a tag or a commit that it has, or run `git fetch` first."


def _commit_of(name: str, root: Path) -> str | None:
    try:
        found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except InputError:
        return None
    return found.decode().strip()


def _is_unchanged(change: Change) -> bool:
    path, before = change
    if before is None or not (before.is_file() and path.is_file()):
        return False
    return filecmp.cmp(before, path, shallow=False)


def _git(
    folder: Path, *arguments: str, given: bytes = b"", variables: dict[str, str] | None = None
) -> bytes:
    # Inside a git hook, these would name the hook's repository in place of that of `folder`.
    inherited = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(
        ["git", "--literal-pathspecs", "--no-optional-locks", *arguments],
        cwd=folder,
        input=given,
        capture_output=True,
        env=inherited | (variables or {}),
    )
    if done.returncode:
        raise InputError(f"git says: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
