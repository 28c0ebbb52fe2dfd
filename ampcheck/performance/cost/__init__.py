"""From an op trace to time, memory and Tensor Core use."""
