"""Explains a difference that a check found, and tries fixes. It never decides a verdict."""
