"""Renders the terminal, JSON, HTML and GitHub reports from verdicts, which are plain data."""
