"""The file that `ampcheck fix` writes, and the rules for replacing an earlier one."""

import ast
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ampcheck.cases.source import ScriptSource, Source
from ampcheck.diagnosis.fix_file import is_unedited_fix, made_for, model_of, with_model, with_owner
from ampcheck.errors import InputError
from ampcheck.report.files import write_atomically
from ampcheck.report.places import relative


@dataclass(frozen=True)
class FixTarget:
    """The path to write to, and the case or script whose model is being fixed."""

    path: Path
    source: Source

    @property
    def _owner(self) -> list[str]:
        """The source's file, and what else tells its model from others in that file."""
        source = self.source
        others = source.arguments if isinstance(source, ScriptSource) else [source.name]
        return [relative(str(source.path.resolve()), self.path.resolve().parent), *others]

    def _earlier_text(self) -> str | None:
        if not self.path.exists():
            return None
        text = self.path.read_text("utf-8", errors="replace") if self.path.is_file() else ""
        if not is_unedited_fix(text):
            raise InputError(
                f"{self.path} exists, and ampcheck fix did not write it or it has been edited "
                "since. Move it, or choose another file with --out."
            )
        return text

    def earlier_modules(self) -> list[str]:
        """Returns the modules of the fix that is there now, or raises if it is another model's."""
        if (text := self._earlier_text()) is None:
            return []
        owner = made_for(text)
        # A file that does not say whose it is counts as that of a model that names it.
        if owner[:1] != self._owner[:1] and (owner or not self.is_named_by_the_source):
            raise self._is_anothers(owner)
        names = re.findall(r"^MODULES = (\[.*?^\])", text, re.S | re.M)
        return list(ast.literal_eval(names[0]))

    @property
    def is_named_by_the_source(self) -> bool:
        name = re.escape(self.path.stem.encode())
        return re.search(rb"\b%b\b" % name, self.source.path.read_bytes()) is not None

    def check_model(self, model: str, all_modules: Collection[str]) -> None:
        """Raises if the fix that is there now is for another model of the same script.

        The script's arguments do not tell, since it may choose its model from a file.
        """
        earlier = model_of(self._earlier_text() or "")
        if earlier not in (None, model) or not set(self.earlier_modules()) <= set(all_modules):
            raise self._is_another_models(earlier)

    def write(self, text: str, modules: list[str], model: str | None = None) -> None:
        """`model` is what `check_model` will be given for the same model."""
        # Other arguments may build another model, so then nothing that the file has may be lost.
        lost = [old for old in self.earlier_modules() if not _is_covered(old, modules)]
        earlier = self._earlier_text() or ""
        if lost and (owner := made_for(earlier)) not in ([], self._owner):
            raise self._is_anothers(owner)
        if lost and model_of(earlier) not in (None, model):
            raise self._is_another_models(model_of(earlier))
        if model := model or model_of(earlier):
            text = with_model(text, model)
        try:
            write_atomically(self.path, with_owner(text, self._owner))
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None

    def _is_another_models(self, model: str | None) -> InputError:
        which = f" (a {model.split()[0].partition('#')[0]})" if model else ""
        return InputError(
            f"{self.path} holds a fix for another model of {self.source.path.name}{which}, or for "
            "one whose modules have changed since. Choose another file with --out, or remove that "
            "one."
        )

    def _is_anothers(self, owner: list[str]) -> InputError:
        whose = f"for {json.dumps(' '.join(owner))}" if owner else "that this model does not use"
        return InputError(
            f"{self.path} holds a fix {whose}. Choose another file with --out, or remove that one."
        )


def _is_covered(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{each}.") for each in modules)
