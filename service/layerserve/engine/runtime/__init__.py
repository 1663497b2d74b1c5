"""Compiled code that executes a plan. It imports only `jit` and itself, as the kernel cache key requires."""
