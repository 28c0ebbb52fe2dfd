"""Predicts the kernels that `torch.compile` would generate for a step, without compiling it.

The step is traced eagerly, with its compiled ops labelled. Inductor keeps the matmuls,
convolutions and attention as they are, and fuses what lies between them, so that most
intermediate results never reach memory. Three passes imitate that:

1. `graph.py` links each op to the values that it reads.
2. `plan.py` decides which values are stored, and which of them are kept for the backward pass.
3. `rewrite.py` writes the trace of the fused kernels and of the allocations that remain.
"""
