"""Drives the user's code: a module's loop, its ranks, or a script."""
