"""Runs in processes of their own, for scripts and for the ranks of a distributed run."""
