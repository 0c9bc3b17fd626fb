"""The resize kernel for CPUs."""
