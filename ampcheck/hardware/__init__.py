"""Device profiles, precision modes, GPU detection, and what each GPU supports.

Importing this package does not import torch, so that the pytest plugin stays cheap to load.
"""
