"""The `gpu` nox session. To use it, add `from ampcheck.nox import gpu` to a noxfile."""

import nox

from ampcheck.gpu_session import check_on_gpu


@nox.session(venv_backend="none", default=False)
def gpu(session: nox.Session) -> None:
    """Check models on the detected GPU: nox -s gpu -- my_model [pytest options]."""
    check_on_gpu(session, session.posargs)
