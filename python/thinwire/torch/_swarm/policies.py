"""Applies a codec only to the tensors that it suits.

A compression error that is harmless in a gradient would ruin a variance, such as Adam's.
"""

from thinwire._codec.policies import Policy, Role, TensorInfo, as_policy, by_role


def for_updates(codec: Policy, others: Policy = "none") -> Policy:
    """A policy that uses ``codec`` for gradients and updates, and ``others`` for the rest."""
    return by_role(gradient=codec, otherwise=others)


def for_roles(codec: Policy, *roles: Role) -> Policy:
    """Restricts a plain codec to ``roles``. A policy sees the roles, so it is left as it is."""
    choices: dict[str, Policy] = dict.fromkeys(roles, codec)
    return codec if callable(codec) else by_role(**choices)


def with_exact_internals(codec: Policy) -> Policy:
    """Wraps ``codec`` so that internal tensors, whose names start with "#", are sent exactly."""
    codec = as_policy(codec)

    def policy(info: TensorInfo) -> Policy:
        return "none" if str(info.key).rpartition("/")[2].startswith("#") else codec

    return policy


def is_lossy(codec: Policy) -> bool:
    """Whether ``codec`` is a lossy codec. A policy is assumed to be lossless."""
    return not callable(codec) and str(as_policy(codec)) not in ("none", "lossless")
