"""Applies a plan to training code that a driver runs, and records the result in a `Run`."""
