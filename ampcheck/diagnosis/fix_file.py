"""Renders the file that `ampcheck fix` writes, and recognises such a file later."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ampcheck.hardware.modes import Mode

_SIGNATURE = "\n\n# Written by `ampcheck fix`, which replaces this file only if it is unedited: "
_OWNER = "\n\n# It was made for "
_MODEL = "\n\n# Its model, and a digest of that model's modules: "


def supports_fix_file(mode: Mode) -> bool:
    """Whether `ampcheck fix` works in this mode: plain autocast, or a model that is cast whole."""
    return mode.is_16_bit and not (mode.master_weights or mode.layer_format)


def fix_text(
    modules: Iterable[str], mode: Mode, margin: float, classes: Mapping[str, str] | None = None
) -> str:
    """Returns the source of a file that keeps these modules in FP32, with a checksum at its end.

    Given the name of each module's class, the file refuses a model that has others.
    """
    from jinja2 import Template  # Jinja takes time to import.

    source = Path(__file__).with_name("amp_fix.py.jinja").read_text(encoding="utf-8")
    template = Template(source, trim_blocks=True, keep_trailing_newline=True)
    return _signed(
        template.render(modules=list(modules), mode=mode, margin=margin, classes=classes)
    )


def is_unedited_fix(text: str) -> bool:
    """Whether `ampcheck fix` wrote this text, and nobody has edited it since."""
    return text == _signed(text.rpartition(_SIGNATURE)[0])


def with_owner(text: str, owner: list[str]) -> str:
    """Adds a line that names the case or script which the fix is for."""
    return _signed(f"{text.rpartition(_SIGNATURE)[0]}{_OWNER}{json.dumps(owner)}")


def with_model(text: str, model: str) -> str:
    """Adds a line that tells the model from others of the same script. Call `with_owner` last."""
    return _signed(f"{text.rpartition(_SIGNATURE)[0]}{_MODEL}{model}")


def model_of(text: str) -> str | None:
    """Returns what `with_model` added to an unedited fix."""
    _, has_model, rest = text.rpartition(_MODEL)
    return rest.partition("\n")[0] if has_model else None


def made_for(text: str) -> list[str]:
    """Returns what `with_owner` added to an unedited fix, which is empty if it added nothing."""
    _, has_owner, owner = text.rpartition(_SIGNATURE)[0].rpartition(_OWNER)
    return list(json.loads(owner)) if has_owner else []


def _signed(body: str) -> str:
    return f"{body}{_SIGNATURE}{hashlib.sha256(body.encode()).hexdigest()[:12]}\n"
