"""Plain PyTorch versions of compiled CUDA libraries, written from those libraries' documentation.

`packages.py` makes them importable where a run would fail without them. `usage.py` holds what the
stand-ins share. Each other file is one library.
"""
