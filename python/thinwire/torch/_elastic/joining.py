"""Finds a host's place in a swarm: the key of its run, and the version of its own weights."""

from collections.abc import Callable

from thinwire._errors import MismatchError
from thinwire.swarm import Swarm, Version
from thinwire.torch._elastic.mirror import Mirror
from thinwire.torch._elastic.model import HostModel
from thinwire.torch._hooks import Hook
from thinwire.torch._swarm import versioning
from thinwire.torch._swarm.key_claim import KeyClaim

_PREFIX = "compress "


def claim_key(
    swarm: Swarm, layout: int, choices: object, model: HostModel, close: Callable[[], None]
) -> KeyClaim:
    """The key has digests of the model and the options, so a host that differs harms no other."""
    if swarm.kind not in ("full", "client"):
        raise ValueError(f"a peer of the kind {swarm.kind!r} cannot train")
    of_model = f"{_PREFIX}{layout % 2**32:08x}"
    key = f"{of_model}.{versioning.digest(choices) % 2**16:04x}"
    peers = swarm.peers()
    own = {name for peer in peers if peer.id == swarm.id for name in peer.progress}
    theirs = {name for peer in peers for name in peer.progress if name.startswith(_PREFIX)} - own
    if theirs and not any(name.startswith(key) for name in theirs | own):
        if any(name.startswith(of_model) for name in theirs):
            raise MismatchError(
                "the run's other hosts pass another codec, exact or local_steps to compress"
            )
        raise MismatchError(
            "the run's other hosts train another model: its tensors differ in name, shape, dtype "
            "or requires_grad. Run the same script, or give this run another name"
        )
    # The rounds' thread holds the claim, and must not keep a model alive that the user has dropped.
    return KeyClaim(swarm, key, model.trained.values(), Hook(close, weak=True))


def first_version(swarm: Swarm, key: str, mirror: Mirror) -> Version:
    return versioning.for_new_peer(swarm, key, versioning.digest(mirror.digests()))
