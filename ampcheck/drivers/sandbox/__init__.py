"""Keeps a script from changing anything outside its own run.

`Policy` says what is allowed. Two layers enforce it, both from before the script's first line:

- In Python (`inside.py`), writes are redirected to a scratch folder, HTTP requests that only read
  are let through, and everything else that the policy forbids raises an error.
- On Linux (`outside.py`), the kernel holds native code and subprocesses to the same policy.

It guards against accidents. It is not built to hold code that tries to get out.
"""
