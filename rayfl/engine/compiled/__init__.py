"""The compiled engine: one client at a time, in kernels that LLVM builds for this processor."""
