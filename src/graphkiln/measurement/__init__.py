"""What tuning and profiling share: interleaved timing, time budgets, inputs, matching kernels."""
