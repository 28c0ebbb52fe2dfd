"""What the `gpu` session does, apart from `ampcheck.nox` so that a noxfile can build on it."""

import shutil
import sys
from importlib.util import find_spec

import nox


def check_on_gpu(session: nox.Session, arguments: list[str]) -> None:
    """Installs nothing: the user's torch was chosen for their driver, and must stay."""
    count = next((n for n, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    modules = [f"--ampcheck={module}" for module in arguments[:count]]
    flags = {word.partition("=")[0] for word in arguments[count:]}
    if not modules and not flags & {"--ampcheck", "--ampcheck-script"}:
        session.error("Name the model module to check, as in: nox -s gpu -- my_model")
    # Without this, a module's own `profiles` could leave the GPU at hand unused.
    profile = [] if "--ampcheck-profile" in flags else ["--ampcheck-profile=detected"]
    options = [*modules, "--ampcheck-require-gpu", *profile, *arguments[count:]]
    session.run(users_python(), "-m", "pytest", *options, external=True)


def users_python() -> str:
    """nox's own Python, unless nox lives apart from torch, as it does under pipx."""
    if find_spec("torch"):
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable
