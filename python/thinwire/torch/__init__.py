"""The PyTorch front: ``thinwire.torch.compress(model)``.

Importing it also adds the backend ``"thinwire"`` to ``torch.distributed``.
"""

from thinwire.torch import decentralized
from thinwire.torch._backend import lossy
from thinwire.torch._compress import Compression, CompressionStats, compress
from thinwire.torch._decision import Decision
from thinwire.torch._embedding import StoreEmbedding
from thinwire.torch._exchange import is_small
from thinwire.torch._one_bit_adam import OneBitAdam
from thinwire.torch._pipeline import PipelineCompression, PipelineStats, compress_pipeline
from thinwire.torch._swarm import CollaborativeOptimizer, DiLoCo, TrainingAverager
from thinwire.torch._trainer import StoreTrainer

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
    "TrainingAverager",
    "compress",
    "compress_pipeline",
    "decentralized",
    "is_small",
    "lossy",
]
