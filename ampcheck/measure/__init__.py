"""Traces, times and weighs a step."""
