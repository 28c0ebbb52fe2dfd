"""`Revisions`, which runs a case from the working tree and from another revision.

The old code runs in the sandbox, at the usual paths. It finds the revision's version of each
changed file there, just as a script finds the files that it has written itself. So imports of any
kind get the old code, and untracked data is where it always is.
"""

import json
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from tempfile import mkdtemp

from ampcheck.cases.revision import Change, Revision
from ampcheck.cases.source import ModuleSource
from ampcheck.drivers.runner import Runner
from ampcheck.drivers.sandbox.overlay import prepare_changes
from ampcheck.errors import InputError
from ampcheck.installed import inside_packages, is_installed
from ampcheck.run.plan import GivenWeights, Recorded

_NATIVE_SOURCES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs"}
_EXTENSIONS = {".so", ".pyd"}


class Revisions:
    """The two runners of one case. Closing the runner that it was made from closes both."""

    def __init__(self, runner: Runner, revision: Revision) -> None:
        self.revision = revision
        folder, settings = runner.executor.folder, runner.executor.settings
        self.changes = revision.export(Path(mkdtemp(dir=folder)))
        files = Path(mkdtemp(dir=folder))
        prepare_changes(files, self.changes)
        self.old = runner.with_settings(replace(settings, files=files))
        self.new = runner
        if isinstance(runner.source, ModuleSource):
            # In pytest's own process, its helper modules would keep their state between runs.
            self.new = runner.with_settings(replace(settings, files=Path(mkdtemp(dir=folder))))
        self._given: dict[GivenWeights, Runner] = {}

    def given(self, weights: GivenWeights, draws: tuple[Recorded, ...]) -> Runner:
        """Returns the old code's runner that gets the weights and the draws of one new run."""
        return self._given.setdefault(weights, self.old.given(weights, draws))

    def require_old_code(self, imported: set[Path]) -> None:
        """Raises `InputError` if the old run has imported code that was not the revision's."""
        name, root = self.revision.name, self.revision.root
        for file in sorted(imported):
            if change := self._installed_from(file):
                raise InputError(
                    f"{change.path.relative_to(root)} has changed since {name}, but the case "
                    f"imports an installed copy of it ({file}), which is the same for both. "
                    "Install the project in editable mode: pip install -e ."
                )
            is_own = file.is_relative_to(root) and not is_installed(file)
            if is_own and file.suffix in _EXTENSIONS:
                for path in (c.path for c in self.changes if c.path.suffix in _NATIVE_SOURCES):
                    raise InputError(
                        f"{path.relative_to(root)} has changed since {name}, and ampcheck cannot "
                        f"build {file.name} as it was. Compare the two builds with "
                        "ampcheck.assert_equivalent."
                    )

    def _installed_from(self, file: Path) -> Change | None:
        """Returns the changed file of which this is a copy in site-packages."""
        inside = inside_packages(file)
        if not (inside and file.is_file()):
            return None
        for change in self.changes:
            if change.path.parts[-len(inside) :] == inside:
                versions = [each.read_bytes() for each in change if each and each.is_file()]
                if file.read_bytes() in filter(None, versions) or self._has_installed(file):
                    return change
        return None

    def _has_installed(self, file: Path) -> bool:
        """Whether pip has installed the file from this repository, perhaps at a third commit."""
        for each in distributions():
            origin = json.loads(each.read_text("direct_url.json") or "{}").get("url", "")
            is_from_here = f"{origin}/".startswith(f"{self.revision.root.as_uri()}/")
            if is_from_here and file in (Path(n.locate()).resolve() for n in each.files or ()):
                return True
        return False


def revisions_of(runner: Runner, revision: Revision) -> Revisions:
    """Returns the same object for all targets of a case, so that they share their runs."""
    if runner.revisions is None:
        runner.revisions = Revisions(runner, revision)
    revisions: Revisions = runner.revisions
    return revisions
