"""The PyTorch frontend, whose main entry point is ``thinwire.torch.compress(trainer)``.

Importing this package also registers the backend ``"thinwire"`` with ``torch.distributed``.
"""

from thinwire.torch import _pickled_names, decentralized  # noqa: F401
from thinwire.torch._auto.decision import Decision
from thinwire.torch._compress import compress
from thinwire.torch._distributed.backend import lossy
from thinwire.torch._elastic.handle import SwarmCompression
from thinwire.torch._handle import Compression
from thinwire.torch._local.diloco import DiLoCo
from thinwire.torch._one_bit_adam import OneBitAdam
from thinwire.torch._pipeline.compression import (
    PipelineCompression,
    PipelineStats,
    compress_pipeline,
)
from thinwire.torch._reducer import is_small
from thinwire.torch._report import CompressionStats
from thinwire.torch._store.embedding import StoreEmbedding
from thinwire.torch._store.trainer import StoreTrainer
from thinwire.torch._swarm import CollaborativeOptimizer, TrainingAverager

__all__ = [
    "CollaborativeOptimizer",
    "Compression",
    "CompressionStats",
    "Decision",
    "DiLoCo",
    "OneBitAdam",
    "PipelineCompression",
    "PipelineStats",
    "StoreEmbedding",
    "StoreTrainer",
    "SwarmCompression",
    "TrainingAverager",
    "compress",
    "compress_pipeline",
    "decentralized",
    "is_small",
    "lossy",
]
