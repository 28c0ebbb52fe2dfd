"""The recorder for real training runs, and the replay of the incidents that it saves.

In every step, `taping.py` notes which calls led to the loss. If the loss or a gradient is not
finite, `investigation.py` makes those calls again under the checks' own inspectors, while
`undo.py` keeps that from changing the job. `capture.py` saves what `replay.py` needs.
"""
