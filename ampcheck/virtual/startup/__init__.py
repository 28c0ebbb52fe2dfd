"""The folder that is put on the PYTHONPATH of child processes, for its `sitecustomize.py`."""
