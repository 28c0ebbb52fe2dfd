"""Sets apart what two libraries ask of the GPU, which most scripts import and never use.

transformers and peft import torchao and bitsandbytes wherever they are installed, and both read
the GPU's capability as they are imported. That alone would keep every profile from sharing a run.
They ask only to choose their own kernels, so the answer bears on a run only if it uses them.

This does not hold for any library: another may patch torch, or hand its answer to a third.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getattr_static
from pathlib import Path
from traceback import walk_stack
from typing import Any

from ampcheck.hooks import fast_paths
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_users
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.state import fact_of

LIBRARIES = ("torchao", "bitsandbytes")


class ImportTimeQueries:
    """Records what torchao and bitsandbytes asked, and tells whether a run uses them."""

    def __init__(self) -> None:
        self.profile_facts_read: set[str] = set()
        self._servers_modules: set[str] = set()

    @contextmanager
    def set_apart(self) -> Iterator[None]:
        """Inside, these libraries' questions are recorded here and not by the virtual GPU."""
        gpu = active_gpu()

        def consult(original: Any, name: str) -> Any:
            if gpu is None or _library_being_imported() not in LIBRARIES:
                return original(name)
            self.profile_facts_read.add(name)
            return fact_of(gpu.profile, name)

        with Patches() as patches:
            if gpu is not None and fast_paths.are_on():
                patches.wrap(gpu, "consult", consult)
            yield

    def note_servers_modules(self) -> None:
        """None of them is the user's, so `are_used` need not read them."""
        self._servers_modules = set(sys.modules) - {"__main__"}

    def are_used(self) -> bool:
        """Whether this run uses the libraries. Call it once the model and optimizer exist."""
        return self._are_named_by_the_user() or _have_made_objects()

    def _are_named_by_the_user(self) -> bool:
        for name in sys.modules.keys() - self._servers_modules:
            file = getattr_static(sys.modules[name], "__file__", None)  # Some import when asked.
            if isinstance(file, str) and is_users(file) and Path(file).is_file():
                text = Path(file).read_bytes()
                if any(library.encode() in text for library in LIBRARIES):
                    return True
        return False


def _have_made_objects() -> bool:
    """Whether one of their layers, tensors or optimizers exists.

    The server's own objects are frozen, so `gc.get_objects` leaves them out.
    """
    kinds = set(map(type, gc.get_objects()))
    return any(str(kind.__module__).partition(".")[0] in LIBRARIES for kind in kinds)


def _library_being_imported() -> str:
    """Returns the package of the innermost module that is being imported."""
    bodies = (frame for frame, _ in walk_stack(None) if frame.f_code.co_name == "<module>")
    return next((str(body.f_globals.get("__name__")).partition(".")[0] for body in bodies), "")
