"""Rules that pick a codec for each tensor. Any argument that takes a codec also takes a policy.

A policy is any callable that takes a ``TensorInfo`` and returns a codec or another policy. It runs
on the caller's thread, before anything is sent. In a collective, all ranks must choose alike.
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
