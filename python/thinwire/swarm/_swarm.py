"""One peer of a swarm."""

import atexit
import contextlib
import errno
import logging
import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import as_int, as_secret, check_choice
from thinwire._codec.policies import Key, Policy, as_policy, check_key
from thinwire._core import Swarm as CoreSwarm
from thinwire._errors import Error
from thinwire.swarm._download import PendingDownload
from thinwire.swarm._offers import Offer, Offers
from thinwire.swarm._reports import (
    Download,
    PeerInfo,
    Progress,
    SwarmStats,
    Version,
    to_peer_info,
    to_swarm_stats,
)
from thinwire.swarm._round import PendingRound
from thinwire.swarm._tensors import Roles, Tensors, flatten_tensors

_log = logging.getLogger("thinwire")


class Swarm:
    """One peer of a run that peers join and leave at any time.

    The constructor returns once the peer has joined. All connections use TLS 1.3, keyed by the
    secret. As a context manager, the swarm closes on exit. After ``close``, ``report_progress`` and
    ``withdraw`` publish nothing, and other methods that need the network raise ``ValueError``. In a
    forked child they raise ``Error``. A key that is not a string, an integer or ``None`` raises
    ``TypeError``.

    Args:
        run_name: The name of the run, which all its peers share.
        secret: The secret that all peers share. Defaults to ``THINWIRE_SECRET``.
        peers: The ``"HOST:PORT"`` of one or more peers that are already in the run. With none, this
            peer starts the run.
        listen: The ``"HOST"`` or ``"HOST:PORT"`` to listen on. The default is any free port, on
            loopback unless one of ``peers`` is on another machine.
        kind: ``"full"``, ``"client"`` (only dials out), ``"auxiliary"`` (reduces and relays for
            other peers) or ``"observer"`` (only reads). The default is full, or a client if other
            peers cannot dial this peer.
        announce: The address that other peers should dial, if this peer is behind a router.
        bytes_per_second: The speed of this peer's link, which sets its share of the reduction. It
            is measured by default. With 0, the peer reduces nothing.
        connections: The number of connections for tensors to each peer. The default is 1, or 4 if
            the round trip exceeds 20 ms.
        label: A name for people, shown by ``thinwire status``.
        timeout: Seconds that joining may take.
        heartbeat_timeout: Seconds of silence after which a peer is lost. Use the same value on all
            peers.

    Attributes:
        run_name: The name of the run.
        id: This peer's id, in hexadecimal.
        kind: The kind that this peer turned out to be.
        address: The address for other peers' ``peers``, or ``None`` for a client or an observer.

    Raises:
        TypeError: A name or an address is not a string.
        ValueError: An argument is invalid, or there is no secret.
        TimeoutError: None of ``peers`` answered within ``timeout``.
        Error: The ``peers`` have another secret or run name, or cannot dial a peer whose ``kind``
            requires that.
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
        # The extension's own TypeError would quote every argument, including the secret.
        optional = [text for text in (listen, announce) if text is not None]
        for text in (run_name, label, *addresses, *optional):
            if not isinstance(text, str):
                raise TypeError(f"a name or an address is a string, not {type(text).__name__}")
            text.encode()
        # The addresses may be lines from a file, with a byte-order mark or blank lines.
        lines = [line for text in addresses if (line := text.lstrip("\ufeff").strip())]
        if addresses and not lines:
            raise ValueError("peers has only blank lines: to begin a run, leave it out")
        self._connect: Callable[[], CoreSwarm] = lambda: _core.open_swarm(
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
        self.run_name, self._is_founder, self._finds_kind = run_name, not lines, kind is None
        self.kind = self.id = ""
        self.address: str | None = None
        """The address for other peers' ``peers``, or ``None`` for a client or an observer."""
        self._offers = Offers()
        weakref.finalize(self, self._offers.mailbox.close)
        self._connection: CoreSwarm | Error
        try:
            self._connection = self._connect()
        except Error as error:
            # All ranks of a host run the same line, and only one can have the port. `compress`
            # needs no more, so the others raise the error if they use the swarm.
            if not (_is_one_of_several_ranks() and os.strerror(errno.EADDRINUSE) in str(error)):
                raise
            self._connection = error
        else:
            self._join()

    @property
    def _core(self) -> CoreSwarm:
        if isinstance(self._connection, Error):
            raise self._connection
        return self._connection

    def _take_port(self) -> None:
        """Joins now, if another rank of this host had the port and has closed its swarm."""
        if isinstance(self._connection, Error):
            self._connection = self._connect()
            self._join()

    def _join(self) -> None:
        _open_swarms.add(self)
        try:
            self.kind = self._core.wait(self._core.joined()).name
        except BaseException:
            self.close()
            raise
        self.id = self._core.id
        self.address = self._core.address if self.kind in ("full", "auxiliary") else None
        if self._finds_kind and self.kind == "client":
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

        If a member is lost, the others retry without it. After an error the tensors are unchanged.

        Args:
            tensors: A floating-point tensor, a list of them, or a mapping by name.
            weight: This peer's weight in the mean. With 0, the peer gets the mean and does not
                affect it.
            codec: The codec or policy for the tensors that this peer sends.
            reply: With ``"mean"``, every member gets the same bits. With ``"difference"``, each
                member gets the mean minus what it sent, which loses less to a codec.
            group_size: A group starts once it has this many peers. By default it waits for every
                known peer.
            timeout: Seconds that matchmaking may take, and that the exchange may go without
                progress.
            key: Only peers with the same key form a group. The key also names the codec state, so a
                codec with error feedback needs a key.
            out: Tensors for the result, in the order of ``tensors``, which then stay unchanged.
            role: The role that a policy sees: one for all tensors, or one for each.
            reply_codec: The codec or policy for replies, which cannot have error feedback. Defaults
                to ``codec``, but to ``"eden4"`` for ``"lowrank"`` and for feedback under 8 bits.
            alpha: The fraction of the way to the mean that the tensors move.
            min_group_size: The fewest peers that form a group once ``matchmaking_time`` has passed.
            quorum: The fewest peers that must both start and finish the round.
            matchmaking_time: Seconds to wait for more peers once ``min_group_size`` have arrived.
            part_bytes: Tensors are sent in parts of about this many encoded bytes.
            note: Up to 4096 bytes that the other members see in their reports.
            version: The version of this peer's state. Only peers with the greatest known version
                average, and the others' reports say that they are ``behind``.
            keep_replies: Whether the report also keeps the result in its encoded form.
            async_op: Whether to return at once, without waiting for the round.

        Returns:
            A ``RoundReport``, or a ``PendingRound`` if ``async_op`` is true.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: An argument is invalid, a round with the same key is running, or this peer
                is an auxiliary or an observer.
            TimeoutError: No group formed within ``timeout``.
            MismatchError: The other peers have different tensors, codecs or options.
            Error: The swarm was closed during the round, or 10 attempts failed.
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
        outs = None if out is None else flatten_tensors(out)
        pending_round = PendingRound(
            self._core, flatten_tensors(tensors, role), outs, codec, reply_codec, options
        )
        if async_op:
            return pending_round
        try:
            return pending_round.wait()
        finally:
            # After Ctrl-C the caller has no handle, so the round must stop using the tensors.
            pending_round.cancel()

    def state_dict(self, *, key: Key = None) -> dict[str, Any]:
        """Save the codec state, such as the residuals of error feedback.

        Args:
            key: The key of the rounds whose state to save.

        Returns:
            The state after the last completed round under ``key``.
        """
        return state_dicts.pack("Swarm", *self._core.save(_as_key(key)))

    def load_state_dict(self, state: Mapping[str, Any], *, key: Key = None) -> None:
        """Restore the codec state. This peer keeps its own random seed.

        Args:
            state: A result of ``state_dict``.
            key: The key of the rounds that will use the state.

        Raises:
            TypeError: ``state`` is not a mapping.
            DecodeError: ``state`` is damaged, or does not come from a ``Swarm``.
            ValueError: A round under ``key`` is running.
        """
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
        """Let other peers download this peer's state.

        Args:
            get_state: Returns ``(metadata, tensors)`` or ``(metadata, tensors, roles)``, where the
                metadata must be serializable as JSON. It is called on another thread, and only when
                a peer asks.
            key: The key under which the state is offered.
            codec: The codec or policy for the tensors.
            priority: Offers with a higher priority are tried first.
            lock: Held while ``get_state`` runs and the tensors are encoded, but not while they are
                sent.

        Raises:
            TypeError: ``get_state`` is not callable, or ``codec`` is not a codec or a policy.
            ValueError: The key, the codec or the priority is invalid.
        """
        if not callable(get_state):
            raise TypeError(f"get_state is a function, not {type(get_state).__name__}")
        name = _as_key(key)
        offer = Offer(lambda _: get_state(), as_policy(codec), lock or contextlib.nullcontext())
        if priority is not None:
            self.report_progress(name, Progress(Version(float(priority))))
        self._offer(name, offer)

    def _offer(self, key: str, offer: Offer) -> None:
        self._offers.add(key, offer)
        self._core.offer_state(key, self._offers.mailbox)
        self.peers()  # This lookup publishes the offer before the method returns.

    def download_state(
        self,
        *,
        key: Key = None,
        newer_than: Version | None = None,
        timeout: float = 60.0,
        max_bytes: int = 2**36,
    ) -> Download | None:
        """Download the state that another peer, the donor, offers.

        Donors with a greater version or priority are tried first. If a donor is lost or stalls, the
        download moves on to the next donor.

        Args:
            key: The key under which the state is offered.
            newer_than: If given, only a greater version is accepted. Rounds in lockstep under
                ``key`` then wait for this peer until its next ``report_progress``, and for at most
                10 minutes.
            timeout: Seconds that a donor may go without sending anything.
            max_bytes: A larger state is refused.

        Returns:
            The state, or ``None`` if no live peer offers a suitable state.

        Raises:
            TypeError: ``newer_than`` is not a ``Version``.
            ValueError: ``timeout`` is not positive, or ``key`` is longer than 256 bytes.
            DecodeError: The downloaded state cannot be decoded.
            Error: Every remaining donor kept failing, or the swarm was closed meanwhile.
        """
        with self._start_download(key, newer_than, timeout, max_bytes) as pending:
            return pending.wait()

    def _start_download(
        self,
        key: Key,
        newer_than: Version | None,
        timeout: float = 60.0,
        max_bytes: int = 2**36,
        *,
        query: str = "",
        donor: str | None = None,
    ) -> PendingDownload:
        """With ``donor``, only that peer is asked. Its offer is given the ``query``."""
        pending = self._core.download_state(
            _as_key(key),
            _as_version(newer_than),
            float(timeout),
            _as_count(max_bytes),
            query,
            donor,
        )
        return PendingDownload(self._core, pending)

    def report_progress(self, key: Key, progress: Progress) -> None:
        """Publish this peer's progress, without waiting.

        Args:
            key: Names the shared work.
            progress: The progress. Its version also becomes the version of the state offered under
                ``key``.

        Raises:
            ValueError: The key is too long, or a number is non-finite.
        """
        # A caller may still apply a finished round, and report it, after closing.
        if self._is_open:
            self._core.report_progress(_as_key(key), *progress)
        self._offers.versions[_as_key(key)] = progress.version

    def withdraw(self, key: Key = None) -> None:
        """Withdraw a state offer and a progress report.

        Args:
            key: The key of the offer and the report.
        """
        if self._is_open:
            self._core.withdraw(_as_key(key))
        self._offers.remove(_as_key(key))

    def peers(self, *, fresh: bool = True) -> list[PeerInfo]:
        """List the live peers of the run.

        Args:
            fresh: Whether to look the peers up now. Otherwise the list comes from the last lookup,
                with no wait for the network.

        Returns:
            The peers, including this peer unless it is an observer.
        """
        return [to_peer_info(fields) for fields in self._core.wait(self._core.peers(bool(fresh)))]

    def stats(self) -> SwarmStats:
        """Count this peer's rounds and traffic.

        Returns:
            The totals since the peer was created.
        """
        return to_swarm_stats(self._core.wait(self._core.stats()))

    def put(self, key: str, value: bytes, lifetime: float, *, subkey: str = "") -> bool:
        """Store a record in the run's directory, a distributed hash table.

        Args:
            key: The key to store the record under.
            value: At most 64 KiB.
            lifetime: Seconds until the record expires, up to one day.
            subkey: Tells apart the records under one key.

        Returns:
            False if a stored record with the same subkey will outlive this record, or if the key or
            the peers that store it are full. Otherwise True.

        Raises:
            ValueError: The value or the subkey is too long, or the lifetime is out of range.
            Error: No peer of the directory can be reached.
        """
        pending = self._core.put(
            _as_key(key), _as_key(subkey), bytes(memoryview(value)), float(lifetime)
        )
        return bool(self._core.wait(pending))

    def get(self, key: str) -> dict[str, bytes]:
        """Fetch records from the run's directory.

        Args:
            key: The key that the records were stored under.

        Returns:
            The values of the unexpired records, by subkey.

        Raises:
            Error: No peer of the directory can be reached.
        """
        return dict(self._core.wait(self._core.get(_as_key(key))))

    def close(self) -> None:
        """Cancel the running operations and leave the run. Closing again does nothing."""
        _open_swarms.discard(self)
        if not isinstance(self._connection, Error):
            self._connection.close()
        self._offers.close()

    @property
    def _is_open(self) -> bool:
        return self in _open_swarms

    def __enter__(self) -> "Swarm":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_one_of_several_ranks() -> bool:
    return (
        os.environ.get("LOCAL_WORLD_SIZE", "1") != "1" or os.environ.get("LOCAL_RANK", "0") != "0"
    )


def _as_key(key: Key) -> str:
    check_key(key)
    return "" if key is None else str(key)


def _as_version(version: Version | None) -> Version | None:
    if version is not None and not isinstance(version, tuple):
        raise TypeError(f"expected a thinwire.swarm.Version, not {type(version).__name__}")
    return version


def _as_count(number: int) -> int:
    """Clamp to a range that the extension's integer type holds. The extension checks the value."""
    return min(max(operator.index(number), 0), 2**62)


_open_swarms: "weakref.WeakSet[Swarm]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_open_swarms.clear)


@atexit.register
def _close_all() -> None:
    for swarm in list(_open_swarms):
        swarm.close()
