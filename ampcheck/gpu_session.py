"""The body of the `gpu` nox session.

It is separate from `ampcheck.nox` so that a noxfile can call it without registering that session.
"""

import shutil
import sys
from importlib.util import find_spec

import nox


def check_on_gpu(session: nox.Session, arguments: list[str]) -> None:
    """Runs pytest with ampcheck on the detected GPU.

    The arguments are model modules, followed by any pytest options. Nothing is installed, because
    the user chose their torch build to match their driver.
    """
    count = next((n for n, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    modules = [f"--ampcheck={module}" for module in arguments[:count]]
    flags = {word.partition("=")[0] for word in arguments[count:]}
    if not modules and not flags & {"--ampcheck", "--ampcheck-script"}:
        session.error("Name the model module to check, as in: nox -s gpu -- my_model")
    # Otherwise a module's own `profiles` setting could leave this machine's GPU unused.
    profile = [] if "--ampcheck-profile" in flags else ["--ampcheck-profile=detected"]
    options = [*modules, "--ampcheck-require-gpu", *profile, *arguments[count:]]
    session.run(users_python(), "-m", "pytest", *options, external=True)


def users_python() -> str:
    """Returns the Python interpreter that has the user's torch.

    That is nox's own interpreter, unless nox has a separate environment, as it does under pipx.
    """
    if find_spec("torch"):
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable
