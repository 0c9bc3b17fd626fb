"""Writes LLVM IR from Python that reads like the code it emits, and compiles it for any target."""
