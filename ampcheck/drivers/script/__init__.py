"""Runs a training script as it is, and finds its model and its steps by watching."""
