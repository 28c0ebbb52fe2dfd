"""Step time and memory: tracing, the cost model, measurements on real devices, and advice."""
