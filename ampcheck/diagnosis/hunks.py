"""Splits the changes between two revisions into hunks, and shows those that a run has used."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from ampcheck.cases.revision import Change
from ampcheck.run.coverage import Line

_MOST_BYTES = 2**20
"""A larger file is data, and is only named."""
_SHOWN_HUNKS, _SHOWN_LINES, _SHOWN_CHARACTERS = 4, 8, 200


@dataclass(frozen=True, kw_only=True)
class Hunk:
    """Some lines in a row that were replaced, added or removed."""

    file: str
    old_lines: range
    new_lines: range
    removed: tuple[str, ...] = ()
    added: tuple[str, ...] = ()

    @property
    def is_code(self) -> bool:
        return self.file.endswith(".py")

    @property
    def old(self) -> list[Line]:
        return [(self.file, line) for line in self.old_lines]

    @property
    def new(self) -> list[Line]:
        return [(self.file, line) for line in self.new_lines]

    @property
    def place(self) -> str:
        path = Path(self.file)
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{shown}:{self.new_lines.start}"


def hunks_of(changes: Iterable[Change]) -> Iterator[Hunk]:
    for path, before in changes:
        old, new = _lines_of(before), _lines_of(path)
        if old is None or new is None:
            yield Hunk(file=str(path), old_lines=range(1, 1), new_lines=range(1, 1))
            continue
        matcher = SequenceMatcher(None, old, new, autojunk=False)
        for kind, old_start, old_end, start, end in matcher.get_opcodes():
            removed, added = old[old_start:old_end], new[start:end]
            if kind != "equal" and any(map(str.strip, removed + added)):
                yield Hunk(
                    file=str(path),
                    old_lines=range(old_start + 1, old_end + 1),
                    new_lines=range(start + 1, end + 1),
                    removed=tuple(removed),
                    added=tuple(added),
                )


def _lines_of(path: Path | None) -> list[str] | None:
    """Returns None for a file that is no short text."""
    if path is None or not path.is_file():
        return []
    if path.stat().st_size > _MOST_BYTES:
        return None
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return None if "\0" in text else text.split("\n")


def shown(hunks: list[Hunk], old_lines: Container[Line], new_lines: Container[Line]) -> str:
    """Formats the first hunks as a diff, and names the others. The lines are those that ran."""
    lines = []
    for hunk in hunks[:_SHOWN_HUNKS]:
        lines.append(f"  {hunk.place}")
        sides = ("-", hunk.removed, hunk.old, old_lines), ("+", hunk.added, hunk.new, new_lines)
        for sign, own, places, ran in sides:
            used = [text for text, place in zip(own, places, strict=True) if place in ran]
            chosen = used if used and len(own) > _SHOWN_LINES else own
            texts = [text[:_SHOWN_CHARACTERS] for text in chosen if text.strip()]
            lines += [f"    {sign} {text}" for text in texts[:_SHOWN_LINES]]
            if len(texts) > _SHOWN_LINES:
                lines.append(f"    {sign} ({len(texts) - _SHOWN_LINES} more)")
    if rest := hunks[_SHOWN_HUNKS:]:
        lines.append(f"  and {len(rest)} more, from {rest[0].place} on")
    return "\n".join(lines)
