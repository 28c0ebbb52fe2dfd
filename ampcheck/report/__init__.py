"""Terminal, JSON, HTML and GitHub reports, from verdicts as plain data."""
