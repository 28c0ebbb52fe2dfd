"""The text of the file that `ampcheck fix` writes, and how to recognise such a file again."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ampcheck.hardware.modes import Mode

_SIGNATURE = "\n\n# Written by `ampcheck fix`, which replaces this file only if it is unedited: "


def fix_text(modules: Iterable[str], mode: Mode, margin: float) -> str:
    from jinja2 import Template  # Jinja takes time to import.

    source = Path(__file__).with_name("amp_fix.py.jinja").read_text(encoding="utf-8")
    template = Template(source, trim_blocks=True, keep_trailing_newline=True)
    return _signed(template.render(modules=modules, mode=mode, margin=margin))


def is_unedited_fix(text: str) -> bool:
    return text == _signed(text.rpartition(_SIGNATURE)[0])


def _signed(body: str) -> str:
    return f"{body}{_SIGNATURE}{hashlib.sha256(body.encode()).hexdigest()[:12]}\n"
