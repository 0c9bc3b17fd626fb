"""Writes LLVM IR, for any target, from Python that reads like the code it emits."""
