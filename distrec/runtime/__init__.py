"""Executors, in this process or on Ray. Only `runtime.ray` imports Ray and DeepSpeed."""
