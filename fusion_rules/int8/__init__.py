"""`to_int8`: post-training quantization."""
