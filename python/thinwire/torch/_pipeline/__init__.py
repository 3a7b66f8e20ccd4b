"""Compression for ``torch.distributed.pipelining``."""
