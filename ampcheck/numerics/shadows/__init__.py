"""Inspectors that follow a run op by op. Each runs inside the run, and returns plain data."""
