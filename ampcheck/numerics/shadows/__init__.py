"""Closer looks at a run, op by op. Each runs inside it, and returns plain data."""
