"""The resize kernel: a pipeline of stages that runs on one cache-sized tile at a time."""
