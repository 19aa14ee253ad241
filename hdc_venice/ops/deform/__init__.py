"""Multi-scale deformable attention: the operator with its reference, and a kernel per device."""
