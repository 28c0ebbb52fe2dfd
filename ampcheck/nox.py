"""The `gpu` session. In a noxfile, `from ampcheck.nox import gpu` is all that it takes."""

import nox

from ampcheck.gpu_session import check_on_gpu


@nox.session(venv_backend="none", default=False)
def gpu(session: nox.Session) -> None:
    """Check models on the detected GPU: nox -s gpu -- my_model [pytest options]."""
    check_on_gpu(session, session.posargs)
