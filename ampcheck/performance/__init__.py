"""Time and memory: traces, the cost model, measurements and advice."""
