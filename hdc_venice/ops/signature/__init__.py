"""Grid signatures, the pooled features of a mask: the operator, its reference and its kernels."""
