"""One peer of a swarm."""

import atexit
import contextlib
import logging
import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import as_int, as_secret, check_choice
from thinwire._codec.policies import Key, Policy, checked
from thinwire.swarm._download import PendingDownload
from thinwire.swarm._offers import Offer, Offers
from thinwire.swarm._reports import (
    Download,
    PeerInfo,
    Progress,
    SwarmStats,
    Version,
    peer_from,
    stats_from,
)
from thinwire.swarm._round import PendingRound
from thinwire.swarm._tensors import Roles, Tensors, listed

_log = logging.getLogger("thinwire")


class Swarm:
    """A peer of the run ``run_name``, which it joins through any of ``peers``, or else begins.

    All connections are TLS 1.3 under the ``secret``, by default ``THINWIRE_SECRET``. ``listen`` is
    ``"HOST:PORT"``, and by default any port, on loopback unless one of ``peers`` is elsewhere.
    ``announce`` is the address that others are to dial, if a router stands between.

    ``kind`` is ``"full"``, ``"client"`` (only dials out), ``"auxiliary"`` (reduces and relays for
    the others) or ``"observer"``. By default it is full, or a client if nobody can dial it.
    ``bytes_per_second`` of its link sets its share of the reducing, and by default is measured.
    ``connections`` to each peer are by default 1, and 4 over a long link.

    ``timeout`` is for joining. A peer is lost after ``heartbeat_timeout`` seconds of silence.
    """

    def __init__(
        self,
        run_name: str,
        secret: str | None = None,
        peers: Sequence[str] | str | None = (),
        listen: str | None = None,
        *,
        kind: str | None = None,
        announce: str | None = None,
        bytes_per_second: float | None = None,
        connections: int | None = None,
        label: str = "",
        timeout: float = 30.0,
        heartbeat_timeout: float = 3.0,
    ) -> None:
        if kind is not None:
            check_choice("kind", kind, list(_core.PeerKind.__members__))
        addresses = [peers] if isinstance(peers, str) else list(peers or ())
        # The extension's own complaint about a type would quote every argument, the secret too.
        optional = [text for text in (listen, announce) if text is not None]
        for text in (run_name, label, *addresses, *optional):
            if not isinstance(text, str):
                raise TypeError(f"a name or an address is a string, not {type(text).__name__}")
            text.encode()
        # They may be the lines of a file.
        lines = [line for text in addresses if (line := text.lstrip("\ufeff").strip())]
        if addresses and not lines:
            raise ValueError("peers has only blank lines: to begin a run, leave it out")
        self._core = _core.open_swarm(
            run_name,
            as_secret(secret),
            lines,
            listen,
            announce,
            None if kind is None else _core.PeerKind[kind],
            None if bytes_per_second is None else float(bytes_per_second),
            None if connections is None else as_int(connections),
            label,
            float(timeout),
            float(heartbeat_timeout),
        )
        self._is_founder = not lines
        self._offers = Offers()
        weakref.finalize(self, self._offers.mailbox.close)
        _open_swarms.add(self)
        try:
            self.kind: str = self._core.wait(self._core.joined()).name
        except BaseException:
            self.close()
            raise
        self.run_name = run_name
        self.id = self._core.id
        self.address = self._core.address if self.kind in ("full", "auxiliary") else None
        """For the ``peers`` of others. A client has none."""
        if kind is None and self.kind == "client":
            _log.warning(
                "not all of the run could dial %s, so this peer is a client", self._core.address
            )

    def __repr__(self) -> str:
        where = f" at {self.address}" if self.address else ""
        return f"<thinwire.Swarm {self.run_name!r}: {self.kind} peer {self.id[:8]}{where}>"

    def average(
        self,
        tensors: Tensors,
        weight: float = 1.0,
        codec: Policy = "none",
        reply: str = "mean",
        group_size: int | None = None,
        timeout: float = 60.0,
        *,
        key: Key = None,
        out: Tensors = None,
        role: Roles = "unspecified",
        reply_codec: "Policy | None" = None,
        alpha: float = 1.0,
        min_group_size: int = 2,
        quorum: int | None = None,
        matchmaking_time: float = 5.0,
        part_bytes: int = 2**16,
        note: bytes = b"",
        version: Version | None = None,
        keep_replies: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Replace the tensors, or fill ``out``, with the weighted mean of a group of peers.

        Returns a ``RoundReport``, or with ``async_op=True`` a ``PendingRound``. If a member is
        lost, the others try again without it. After an error the tensors are as they were.

        ``tensors`` is one, a list, or a map by name. With ``reply="mean"`` every member gets the
        same bits. With ``"difference"`` each gets the mean less what it sent, which loses less to
        a codec. ``alpha`` is how far to move towards the mean.

        Peers with the same ``key`` meet. They start once there are ``group_size``, or by default
        once every known peer is in, and after ``matchmaking_time`` with ``min_group_size``. With a
        ``quorum``, so many must also see the round through. ``timeout`` limits the search, and the
        time that an exchange may go without progress.

        With ``keep_replies``, the report also has the result in the encoded form that it came in.
        """
        check_choice("reply", reply, ("mean", "difference"))
        options = _core.RoundOptions(
            key=_as_key(key),
            weight=float(weight),
            differences=reply == "difference",
            alpha=float(alpha),
            group_size=None if group_size is None else _as_count(group_size),
            min_group_size=_as_count(min_group_size),
            quorum=1 if quorum is None else _as_count(quorum),
            matchmaking_time=float(matchmaking_time),
            timeout=float(timeout),
            part_bytes=_as_count(part_bytes),
            note=bytes(memoryview(note)),
            version=_as_version(version),
            keep_replies=bool(keep_replies),
        )
        outs = None if out is None else listed(out)
        running = PendingRound(self._core, listed(tensors, role), outs, codec, reply_codec, options)
        if async_op:
            return running
        try:
            return running.wait()
        finally:
            running.cancel()  # After Ctrl-C the caller has no handle, so must get its tensors back.

    def state_dict(self, *, key: Key = None) -> dict[str, Any]:
        """The codec state after the last completed round under ``key``."""
        return state_dicts.pack("Swarm", *self._core.save(_as_key(key)))

    def load_state_dict(self, state: Mapping[str, Any], *, key: Key = None) -> None:
        self._core.load(_as_key(key), *state_dicts.unpack(state, "Swarm"))

    def offer_state(
        self,
        get_state: Callable[[], tuple[Any, ...]],
        *,
        key: Key = None,
        codec: Policy = "none",
        priority: float | None = None,
        lock: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        """Let others download ``get_state()``: metadata fit for JSON, tensors, and maybe roles.

        It is called on another thread, and only when a peer asks. ``lock`` is held until the
        tensors have been encoded, and not while they are sent. A high ``priority`` goes first.
        """
        if not callable(get_state):
            raise TypeError(f"get_state is a function, not {type(get_state).__name__}")
        name = _as_key(key)
        self._offers.add(name, Offer(get_state, checked(codec), lock or contextlib.nullcontext()))
        if priority is not None:
            self.report_progress(name, Progress(Version(float(priority))))
        self._core.offer_state(name, self._offers.mailbox)
        self.peers()  # Others can find the offer by the time that this returns.

    def download_state(
        self,
        *,
        key: Key = None,
        newer_than: Version | None = None,
        timeout: float = 60.0,
        max_bytes: int = 2**36,
    ) -> Download | None:
        """The state that another peer offers, or ``None`` if no live peer does.

        It moves on from a donor that is lost or sends nothing for ``timeout`` seconds, and raises
        ``Error`` if those that are left all fail. With ``newer_than``, rounds in lockstep under
        ``key`` wait for this peer until its next ``report_progress``.
        """
        with self._start_download(key, newer_than, timeout, max_bytes) as pending:
            return pending.wait()

    def _start_download(
        self, key: Key, newer_than: Version | None, timeout: float = 60.0, max_bytes: int = 2**36
    ) -> PendingDownload:
        pending = self._core.download_state(
            _as_key(key), _as_version(newer_than), float(timeout), _as_count(max_bytes)
        )
        return PendingDownload(self._core, pending)

    def report_progress(self, key: Key, progress: Progress) -> None:
        """Tell the others, without waiting. Its version is also that of the state on offer."""
        if self in _open_swarms:  # A round that has ended can still be applied after closing.
            self._core.report_progress(_as_key(key), *progress)
        self._offers.versions[_as_key(key)] = progress.version

    def withdraw(self, key: Key = None) -> None:
        """End the offer and the reports under ``key``."""
        if self in _open_swarms:
            self._core.withdraw(_as_key(key))
        self._offers.remove(_as_key(key))

    def peers(self, *, fresh: bool = True) -> list[PeerInfo]:
        """Those that are alive, this one included. Unless ``fresh``, as last seen, with no wait."""
        return [peer_from(fields) for fields in self._core.wait(self._core.peers(bool(fresh)))]

    def stats(self) -> SwarmStats:
        return stats_from(self._core.wait(self._core.stats()))

    def put(self, key: str, value: bytes, lifetime: float, *, subkey: str = "") -> bool:
        """Leave a record in the run's directory.

        Returns False if one that is there will outlive it, or if the key or its keepers are full.
        """
        pending = self._core.put(
            _as_key(key), _as_key(subkey), bytes(memoryview(value)), float(lifetime)
        )
        return bool(self._core.wait(pending))

    def get(self, key: str) -> dict[str, bytes]:
        """The live records under ``key``, by subkey."""
        return dict(self._core.wait(self._core.get(_as_key(key))))

    def close(self) -> None:
        """Cancel what is running, and leave. Closing again does nothing."""
        _open_swarms.discard(self)
        self._core.close()
        self._offers.close()

    def __enter__(self) -> "Swarm":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_key(key: Key) -> str:
    if key is not None and not isinstance(key, str | int):
        raise TypeError(f"a key is a string or a whole number, not {type(key).__name__}")
    return "" if key is None else str(key)


def _as_version(version: Version | None) -> Version | None:
    if version is not None and not isinstance(version, tuple):
        raise TypeError(f"expected a thinwire.swarm.Version, not {type(version).__name__}")
    return version


def _as_count(number: int) -> int:
    """The extension goes on to check it."""
    return min(max(operator.index(number), 0), 2**62)


_open_swarms: "weakref.WeakSet[Swarm]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_open_swarms.clear)


@atexit.register
def _close_all() -> None:
    for swarm in list(_open_swarms):
        swarm.close()
