"""CPU kernels for convolutions, matmuls and pools. Their shapes are part of their code."""
