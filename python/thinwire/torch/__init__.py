"""The PyTorch front: ``thinwire.torch.compress(ddp_model, "eden2")``."""

from thinwire.torch._compress import Compression, CompressionStats, compress

__all__ = ["Compression", "CompressionStats", "compress"]
