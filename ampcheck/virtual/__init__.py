"""The virtual GPU: CUDA's behaviour on CPU tensors."""
