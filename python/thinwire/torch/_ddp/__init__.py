"""Gradient compression for ``DistributedDataParallel``."""
