"""The machine: GPUs, compilers, child processes."""
