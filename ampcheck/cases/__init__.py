"""Turns a module or a script into a case with its settings."""
