"""The resize kernel: a pipeline of phases that runs on one cache-sized tile at a time."""
