"""Detects faults: finds where a run differs from FP32 by more than rounding can explain."""
