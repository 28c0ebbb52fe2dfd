"""Protects the user's files and trackers from a script's trial runs."""
