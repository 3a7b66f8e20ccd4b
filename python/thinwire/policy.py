"""Rules that pick a codec for each tensor. A policy goes wherever a codec goes.

A policy is any callable that takes a ``TensorInfo`` and returns a codec or another policy. It runs
on the caller's thread, before any traffic. In a collective, all ranks must come to the same choice.
"""

from thinwire._codec.policies import (
    Key,
    Observer,
    Policy,
    Role,
    TensorInfo,
    by_role,
    by_size,
    choose,
    observe,
    per_tensor,
    use,
)

__all__ = [
    "Key",
    "Observer",
    "Policy",
    "Role",
    "TensorInfo",
    "by_role",
    "by_size",
    "choose",
    "observe",
    "per_tensor",
    "use",
]
