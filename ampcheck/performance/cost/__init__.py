"""The cost model: estimates a step's time, memory and Tensor Core use from a trace of its ops.

1. Trace (`hollow.py`, `recorder.py`). The whole step runs on the virtual GPU with fake tensors that
   have shapes and strides but take no memory. Attention, RNNs and RMSNorm appear as the single
   kernels that CUDA has. A trace covers one whole optimizer update after a warm-up, so gradient
   accumulation is averaged over its steps.
2. Scale (`scaling.py`). A second trace at twice the batch gives every dimension as a function of
   the batch. A step that branches on its own results runs for real at two small batches.
3. Fuse (`compiled/`). Under `torch.compile`, the ops between two matmuls become one kernel.
4. Time (`rules/`, `pricing/`, `timeline.py`). A rule turns each op into the kernels that PyTorch
   picks for it. The host queues them, and waits wherever the step reads a value.
5. Memory (`memory.py`). Every allocation and free is replayed in a model of the caching allocator,
   with the libraries' workspaces. `max_batch` reserves 5% of the GPU for fragmentation.

The choice of kernel matters most. These times were measured on an H200:

- BatchNorm forward over 64 channels: 0.58 ms in fp16, 0.86 ms in bf16, which does not get cuDNN's
  kernel, and 0.30 ms in bf16 with channels last.
- A 7 x 7 depthwise convolution's backward, channels last: 0.87 ms in bf16, and 9.6 ms in FP32.
- GPT-2's head in bf16: 1.8 ms for 50,304 tokens, and 13.2 ms for 50,257, whose rows are unaligned.
"""
