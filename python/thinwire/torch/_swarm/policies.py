"""Keeps a codec to the tensors that it suits: what is fine for an update would ruin a variance."""

from thinwire._codec.policies import Policy, Role, TensorInfo, by_role, checked


def for_updates(codec: Policy, others: Policy = "none") -> Policy:
    return by_role(gradient=codec, otherwise=others)


def for_roles(codec: Policy, *roles: Role) -> Policy:
    """A policy sees the roles, and so is left to decide for itself."""
    choices: dict[str, Policy] = dict.fromkeys(roles, codec)
    return codec if callable(codec) else by_role(**choices)


def with_exact_internals(codec: Policy) -> Policy:
    """Tensors that the caller did not ask for, whose names start with "#", always go exactly."""
    codec = checked(codec)

    def policy(info: TensorInfo) -> Policy:
        return "none" if str(info.key).rpartition("/")[2].startswith("#") else codec

    return policy


def is_lossy(codec: Policy) -> bool:
    return not callable(codec) and str(checked(codec)) not in ("none", "lossless")
