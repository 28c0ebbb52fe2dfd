"""Turns a request into verdicts, without pytest. Every front end uses this package."""
