"""Tells which files lie among the installed packages."""

from pathlib import PurePath

_FOLDERS = ("site-packages", "dist-packages")


def inside_packages(path: PurePath) -> tuple[str, ...]:
    """Returns the parts of an installed file's path after site-packages, and () for any other.

    For .venv/lib/python3.11/site-packages/timm/layers/mlp.py, that is ("timm", "layers", "mlp.py").
    """
    for parent in path.parents:
        if parent.name in _FOLDERS:
            return path.relative_to(parent).parts
    return ()


def is_installed(path: PurePath) -> bool:
    return bool(inside_packages(path))
