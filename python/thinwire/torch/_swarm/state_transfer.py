"""Offers and downloads an optimizer's state, with only the untrained parameters that differ.

Untrained parameters are those that no round averages, such as frozen ones. A download request
cannot name tensors. So a peer first publishes the digests of its untrained parameters in the
swarm's DHT, where the peer that serves the state reads them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from thinwire._codec.policies import Policy
from thinwire._errors import Error
from thinwire.swarm import Download, Swarm
from thinwire.torch import _state_tree
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._swarm.policies import for_roles
from thinwire.torch._swarm.untrained_parameters import UntrainedParameters

_MAX_DOWNLOAD_ATTEMPTS = 5
_DIGEST_TTL_SECONDS = 600.0  # How long the DHT keeps a peer's digests.
_DIGESTS_PER_RECORD = 4096


class StateTransfer:
    """Both sides of a state download, for one key of a swarm."""

    def __init__(self, swarm: Swarm, key: str, untrained: UntrainedParameters) -> None:
        self._swarm, self._key, self._untrained = swarm, key, untrained
        self._dht_key = f"{key} digests"

    def offer(
        self,
        save: Callable[[], Mapping[str, Any]],
        codec: Policy,
        lock: contextlib.AbstractContextManager[Any],
    ) -> None:
        """Offers the result of ``save``, which is called on another thread with ``lock`` held."""

        def snapshot() -> tuple[Any, ...]:
            state = save()
            return _state_tree.flatten(
                {**state, "missing": self._requested_parameters(state["untrained"])}
            )

        self._swarm.offer_state(
            snapshot, key=self._key, codec=for_roles(codec, "parameter"), lock=lock
        )

    def fetch(self, download: Callable[[], Download | None]) -> Download | None:
        """Calls ``download``, and returns its result with the whole state as the ``metadata``."""
        digests = np.array(list(self._untrained.digests().values()), "<i8")
        starts = range(0, len(digests), _DIGESTS_PER_RECORD)
        try:
            # Retry, since a snapshot taken for another peer may lack tensors that this peer needs.
            for _ in range(_MAX_DOWNLOAD_ATTEMPTS):
                for start in starts:
                    self._publish_digests(
                        start, digests[start : start + _DIGESTS_PER_RECORD].tobytes()
                    )
                if (result := download()) is None:
                    return None
                state = _state_tree.unflatten(result.metadata, result.tensors)
                if set(self._untrained.missing(state["untrained"])) <= state["missing"].keys():
                    return dataclasses.replace(result, metadata=state)
        finally:
            with contextlib.suppress(Error):  # The swarm may have been closed.
                for start in starts:
                    self._publish_digests(start, b"")
        raise Error("no donor sent the frozen parameters that this peer lacks")

    def _publish_digests(self, start: int, digests: bytes) -> None:
        subkey = f"{self._swarm.id} {start}"
        self._swarm.put(self._dht_key, digests, _DIGEST_TTL_SECONDS, subkey=subkey)

    def _requested_parameters(self, digests: Mapping[str, int]) -> NamedTensors:
        """The untrained parameters that some downloading peer does not have."""
        if not digests:
            return {}
        digests_by_peer: dict[str, set[int]] = {}
        for subkey, record in self._swarm.get(self._dht_key).items():
            digests_by_peer.setdefault(subkey.split()[0], set()).update(
                np.frombuffer(record, "<i8").tolist()
            )
        digest_sets = [
            held for peer in self._swarm.peers() if (held := digests_by_peer.get(peer.id))
        ]
        return self._untrained.values(
            [
                name
                for name, digest in digests.items()
                if any(digest not in held for held in digest_sets)
            ]
        )
