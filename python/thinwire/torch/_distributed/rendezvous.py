"""Joining through PyTorch's store, where PyTorch already listens on MASTER_PORT.

The store outlives earlier groups and torchrun's restarts, and ranks cannot count those alike: each
agent counts only its own failures. So fresh random names tell new entries from stale ones:

1. Rank 0 posts the name of a new attempt.
2. Each other rank posts a request, with a name of its own, under the latest attempt that it sees.
3. Rank 0 listens on a free port, and posts an invitation under the name of each request.
"""

import contextlib
import hashlib
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from thinwire import _core
from thinwire._collective.group import Group
from thinwire._errors import Error, PeerLostError, TimeoutError
from thinwire.torch import _compat
from thinwire.torch._distributed import addresses
from thinwire.torch._distributed.carrier import Carrier

_T = TypeVar("_T")
_WARN_AFTER = 30.0
"""Seconds. Ranks often start a few apart, which is not worth a warning."""

_log = logging.getLogger("thinwire")


def timeout_of(process_group: Any) -> float | None:
    """The longest timeout among the process group's backends, in seconds, if any tells its own."""
    _check_member(process_group)
    if isinstance(group := getattr(process_group, "group", None), Group):  # Our own backend.
        return group._core.options.timeout
    return max(_compat.backend_timeouts(process_group), default=None)


def join_torch(process_group: dist.ProcessGroup | None, options: _core.GroupOptions) -> _core.Group:
    """A group with the same ranks in the same order, or by default with all of the job's."""
    if not dist.is_initialized():
        timeout = timedelta(seconds=options.timeout)
        store, rank, size = _ask(
            lambda: next(dist.rendezvous("env://", timeout=timeout)), options.timeout
        )
        # No process group has shown that all who use this store are in one job.
        store = dist.PrefixStore(_core.environment("TORCHELASTIC_RUN_ID"), store)
        return join_store(store, rank, range(size), options)
    process_group = _check_member(dist.group.WORLD if process_group is None else process_group)
    members = dist.get_process_group_ranks(process_group)
    store, rank = _compat.default_store(), dist.get_rank(process_group)
    if options.engine != "torch":
        return join_store(store, rank, members, options)
    carrier = Carrier(process_group)
    group = join_store(store, rank, members, options, carrier.transfers)
    carrier.serve()
    return group


def _check_member(process_group: Any) -> dist.ProcessGroup:
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError("process_group must be one that this rank belongs to")
    return process_group


def join_store(
    store: dist.Store,
    rank: int,
    members: Sequence[int],
    options: _core.GroupOptions,
    transfers: _core.TransferQueue | None = None,
) -> _core.Group:
    """Join as number ``rank`` of ``members``, which are ranks among all that share the store."""
    rendezvous = _core.Rendezvous()
    rendezvous.rank, rendezvous.size = rank, len(members)
    rendezvous.token = _core.environment("THINWIRE_TOKEN")
    rendezvous.address = _core.environment("THINWIRE_ADDRESS")
    if len(members) == 1:
        return _core.join(rendezvous, options, lambda port: None, transfers)

    board = _Board(store, rank, members, options.timeout)
    own = {"host": _core.host_id(), "tmp": _tmp_id(), "route": addresses.route_to_store(store)}
    if rank != 0:
        invitation = board.request_invitation(own)
        if "refusal" in invitation:
            raise Error(f"rank 0 cannot form the group: {invitation['refusal']}")
        rendezvous.host, rendezvous.port = invitation["host"], invitation["port"]
        rendezvous.token = rendezvous.token or invitation["token"]
        return _core.join(rendezvous, options, lambda port: None, transfers)

    requests = board.collect_requests()
    # A token file is private to its user, and the store is open to whoever reaches it.
    has_file = own["tmp"] and all(
        (other["host"], other["tmp"]) == (own["host"], own["tmp"]) for other in requests
    )
    token = "" if rendezvous.token or has_file else _core.make_secret()
    rendezvous.token = rendezvous.token or token

    def invite(port: int) -> None:
        board.answer({"host": rendezvous.host, "port": port, "token": token})

    try:
        if remote := [other for other in requests if other["host"] != own["host"]]:
            rendezvous.host, rendezvous.port = _where_to_listen(own, remote)
        return _core.join(rendezvous, options, invite, transfers)
    except (ValueError, Error) as error:
        with contextlib.suppress(PeerLostError):
            board.answer({"refusal": str(error)})
        raise


def _where_to_listen(own: Mapping[str, Any], remote: Sequence[Any]) -> tuple[str, int]:
    if address := _core.environment("THINWIRE_ADDRESS"):
        return _core.parse_address(address, "THINWIRE_ADDRESS")
    routes = [addresses.Route(*other["route"]) for other in remote if other["route"]]
    return addresses.own_address(own["route"], routes), 0


def _tmp_id() -> str | None:
    """Equal for those processes of a host that can share a token file."""
    if not os.access("/tmp", os.W_OK):
        return None
    folder = os.stat("/tmp")  # noqa: PTH116
    return f"{os.geteuid()} {folder.st_dev} {folder.st_ino}"


class _Board:
    """The entries of one list of members in the store. Values are JSON."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        who = hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16]
        self._store = dist.PrefixStore(f"thinwire/{who}", store)
        self._rank, self._size, self._timeout = rank, len(members), timeout
        self._unanswered: list[str] = []

    def request_invitation(self, about: Mapping[str, Any]) -> Any:
        """On a rank other than 0: returns rank 0's answer."""
        name, attempt = secrets.token_hex(16), None

        def poll() -> Any:
            nonlocal attempt
            if (latest := self._get("attempt")) != attempt:
                attempt = latest
                self._set(f"{attempt}/{self._rank}", {"name": name, **about})
            return self._get(name)

        return self._wait(poll, lambda: "rank 0 and the others")

    def collect_requests(self) -> list[Any]:
        """On rank 0: returns what each other rank says about itself."""
        attempt = secrets.token_hex(16)
        keys = {peer: f"{attempt}/{peer}" for peer in range(1, self._size)}

        def missing() -> str:
            ranks = [str(peer) for peer, key in keys.items() if not self._store.check([key])]
            return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"

        self._ask(lambda: self._set("attempt", attempt))
        self._wait(lambda: self._store.check(list(keys.values())), lambda: self._ask(missing))
        requests = self._ask(lambda: [self._get(key) for key in keys.values()])
        self._unanswered = [request["name"] for request in requests]
        return requests

    def answer(self, answer: Mapping[str, Any]) -> None:
        """On rank 0: answers every request. Only the first call has an effect."""
        while self._unanswered:
            self._ask(lambda: self._set(self._unanswered.pop(), answer))

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _set(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def _wait(self, poll: Callable[[], _T], awaited: Callable[[], str]) -> _T:
        start, pause, warned = time.monotonic(), 0.001, False
        while not (found := self._ask(poll)):
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise TimeoutError(
                    f"rank {self._rank} waited {self._timeout:g} s for {awaited()} to join"
                )
            if waited > _WARN_AFTER and not warned:
                warned = True
                _log.warning("rank %d is still waiting for %s to join", self._rank, awaited())
            time.sleep(pause := min(2 * pause, 0.1))
        return found

    def _ask(self, call: Callable[[], _T]) -> _T:
        return _ask(call, self._timeout)


def _ask(call: Callable[[], _T], seconds: float) -> _T:
    """On a thread of its own: a call to a frozen store heeds neither deadlines nor Ctrl-C."""
    answer: futures.Future[_T] = futures.Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if seconds > _WARN_AFTER and not futures.wait([answer], _WARN_AFTER).done:
        _log.warning("PyTorch's store has been silent for %g s", _WARN_AFTER)
        left = seconds - _WARN_AFTER
    else:
        left = seconds
    try:
        return answer.result(left)
    except futures.TimeoutError:
        cause = f"it has not answered for {seconds:g} s"
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    raise PeerLostError(f"lost PyTorch's store, which rank 0 or its launcher keeps: {cause}", 0)
