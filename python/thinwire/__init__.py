"""Compressed collectives for training over slow links.

``import thinwire.torch`` adds the PyTorch frontend. Nothing in this package's top level needs
PyTorch.
"""

from thinwire import _core, hivemind, policy, swarm, topology, trace
from thinwire._codec.chunks import join_chunks, join_stream, split_chunks
from thinwire._codec.custom import CustomCodec, register_codec
from thinwire._codec.encode import Encoder, decode, encode, encoded_size
from thinwire._codec.unpack import unpack
from thinwire._collective.group import Group, GroupStats, Work
from thinwire._collective.join import init, local_groups
from thinwire._collective.sharded import ShardedWeight
from thinwire._core import (
    Codec,
    codec_names,
    cuda_memory_stats,
    has_cuda,
    has_mpi,
    instruction_set,
    instruction_sets,
    make_secret,
    num_threads,
    set_instruction_set,
    set_num_threads,
)
from thinwire._errors import DecodeError, Error, MismatchError, PeerLostError, TimeoutError
from thinwire._gossip.gossip import Gossip
from thinwire._gossip.window import Window
from thinwire._store.servers import serve
from thinwire._store.store import KeyInfo, ParameterStore, StoreStats
from thinwire.swarm import Swarm

__version__ = _core.version()

__all__ = [
    "Codec",
    "CustomCodec",
    "DecodeError",
    "Encoder",
    "Error",
    "Gossip",
    "Group",
    "GroupStats",
    "KeyInfo",
    "MismatchError",
    "ParameterStore",
    "PeerLostError",
    "ShardedWeight",
    "StoreStats",
    "Swarm",
    "TimeoutError",
    "Window",
    "Work",
    "codec_names",
    "cuda_memory_stats",
    "decode",
    "encode",
    "encoded_size",
    "has_cuda",
    "has_mpi",
    "hivemind",
    "init",
    "instruction_set",
    "instruction_sets",
    "join_chunks",
    "join_stream",
    "local_groups",
    "make_secret",
    "num_threads",
    "policy",
    "register_codec",
    "serve",
    "set_instruction_set",
    "set_num_threads",
    "split_chunks",
    "swarm",
    "topology",
    "trace",
    "unpack",
]
