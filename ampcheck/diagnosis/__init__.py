"""Explains a difference that was found, and tries fixes. It never decides a verdict."""
