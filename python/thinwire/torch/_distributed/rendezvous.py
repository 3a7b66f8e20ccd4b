"""Rendezvous through PyTorch's store, for jobs in which PyTorch already listens on MASTER_PORT.

The store outlives earlier groups and torchrun's restarts. The ranks cannot agree on a count of
those, because each torchrun agent counts only its own failures. So fresh random names distinguish
new entries from stale entries:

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
_WARN_AFTER_SECONDS = 30.0
"""Ranks often start a few seconds apart, which is not worth a warning."""

_log = logging.getLogger("thinwire")


def timeout_of(process_group: Any) -> float | None:
    """The longest timeout of the process group's backends, in seconds, or None if none has one."""
    _check_member(process_group)
    if isinstance(group := getattr(process_group, "group", None), Group):  # Our own backend.
        return group._core.options.timeout
    return max(_compat.backend_timeouts(process_group), default=None)


def join_torch(process_group: dist.ProcessGroup | None, options: _core.GroupOptions) -> _core.Group:
    """Forms a group with the same ranks as ``process_group``, in the same order.

    If ``process_group`` is None, the group has all ranks of the job.
    """
    if not dist.is_initialized():
        timeout = timedelta(seconds=options.timeout)
        store, rank, size = _call_with_timeout(
            lambda: next(dist.rendezvous("env://", timeout=timeout)), options.timeout
        )
        # Without a process group, nothing shows that all users of this store belong to one job, so
        # prefix the keys with the run's id.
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
    """Forms a group through ``store``, in which this process has the rank ``rank``.

    ``members`` lists the group's processes by their ranks among all processes that share the store.
    """
    rendezvous = _core.Rendezvous()
    rendezvous.rank, rendezvous.size = rank, len(members)
    rendezvous.token = _core.environment("THINWIRE_TOKEN")
    rendezvous.address = _core.environment("THINWIRE_ADDRESS")
    if len(members) == 1:
        return _core.join(rendezvous, options, lambda port: None, transfers)

    mailbox = _StoreMailbox(store, rank, members, options.timeout)
    own_info = {"host": _core.host_id(), "tmp": _tmp_id(), "route": addresses.route_to_store(store)}
    if rank != 0:
        invitation = mailbox.request_invitation(own_info)
        if "refusal" in invitation:
            raise Error(f"rank 0 cannot form the group: {invitation['refusal']}")
        rendezvous.host, rendezvous.port = invitation["host"], invitation["port"]
        rendezvous.token = rendezvous.token or invitation["token"]
        return _core.join(rendezvous, options, lambda port: None, transfers)

    requests = mailbox.collect_requests()
    # Prefer a token file, which only its user can read, to a token in the store, which anyone who
    # can reach the store can read.
    shares_token_file = own_info["tmp"] and all(
        (request["host"], request["tmp"]) == (own_info["host"], own_info["tmp"])
        for request in requests
    )
    token = "" if rendezvous.token or shares_token_file else _core.make_secret()
    rendezvous.token = rendezvous.token or token

    def invite(port: int) -> None:
        mailbox.answer({"host": rendezvous.host, "port": port, "token": token})

    try:
        if remote := [request for request in requests if request["host"] != own_info["host"]]:
            rendezvous.host, rendezvous.port = _listen_address(own_info, remote)
        return _core.join(rendezvous, options, invite, transfers)
    except (ValueError, Error) as error:
        with contextlib.suppress(PeerLostError):
            mailbox.answer({"refusal": str(error)})
        raise


def _listen_address(own_info: Mapping[str, Any], remote: Sequence[Any]) -> tuple[str, int]:
    """The host and port on which rank 0 listens for other hosts. Port 0 means any free port."""
    if address := _core.environment("THINWIRE_ADDRESS"):
        return _core.parse_address(address, "THINWIRE_ADDRESS")
    routes = [addresses.Route(*request["route"]) for request in remote if request["route"]]
    return addresses.own_address(own_info["route"], routes), 0


def _tmp_id() -> str | None:
    """An id that is equal for those processes of a host that can share a token file in /tmp."""
    if not os.access("/tmp", os.W_OK):
        return None
    folder = os.stat("/tmp")  # noqa: PTH116
    return f"{os.geteuid()} {folder.st_dev} {folder.st_ino}"


class _StoreMailbox:
    """Exchanges one group's requests and invitations through the store, as JSON values."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        members_digest = hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16]
        self._store = dist.PrefixStore(f"thinwire/{members_digest}", store)
        self._rank, self._size, self._timeout = rank, len(members), timeout
        self._unanswered: list[str] = []
        """The names of the requests that rank 0 has not answered yet."""

    def request_invitation(self, own_info: Mapping[str, Any]) -> Any:
        """On a rank other than 0: posts a request, and returns rank 0's invitation or refusal."""
        name, attempt = secrets.token_hex(16), None

        def poll() -> Any:
            nonlocal attempt
            if (latest := self._get("attempt")) != attempt:
                attempt = latest
                self._set(f"{attempt}/{self._rank}", {"name": name, **own_info})
            return self._get(name)

        return self._poll_until(poll, lambda: "rank 0 and the others")

    def collect_requests(self) -> list[Any]:
        """On rank 0: starts an attempt, and returns the request of every other rank."""
        attempt = secrets.token_hex(16)
        keys = {peer: f"{attempt}/{peer}" for peer in range(1, self._size)}

        def missing() -> str:
            ranks = [str(peer) for peer, key in keys.items() if not self._store.check([key])]
            return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"

        self._call_store(lambda: self._set("attempt", attempt))
        self._poll_until(
            lambda: self._store.check(list(keys.values())), lambda: self._call_store(missing)
        )
        requests = self._call_store(lambda: [self._get(key) for key in keys.values()])
        self._unanswered = [request["name"] for request in requests]
        return requests

    def answer(self, answer: Mapping[str, Any]) -> None:
        """On rank 0: answers every request. Only the first call has an effect."""
        while self._unanswered:
            self._call_store(lambda: self._set(self._unanswered.pop(), answer))

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _set(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def _poll_until(self, poll: Callable[[], _T], describe_missing: Callable[[], str]) -> _T:
        """Calls ``poll`` with backoff until its result is truthy, and returns that result."""
        start, pause, warned = time.monotonic(), 0.001, False
        while not (found := self._call_store(poll)):
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise TimeoutError(
                    f"rank {self._rank} waited {self._timeout:g} s for {describe_missing()} to join"
                )
            if waited > _WARN_AFTER_SECONDS and not warned:
                warned = True
                _log.warning(
                    "rank %d is still waiting for %s to join", self._rank, describe_missing()
                )
            time.sleep(pause := min(2 * pause, 0.1))
        return found

    def _call_store(self, call: Callable[[], _T]) -> _T:
        return _call_with_timeout(call, self._timeout)


def _call_with_timeout(call: Callable[[], _T], seconds: float) -> _T:
    """Runs a call to PyTorch's store on its own thread, and waits at most ``seconds`` for it.

    A call to a store that hangs ignores both its own timeout and Ctrl-C.
    """
    future: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if seconds > _WARN_AFTER_SECONDS and not futures.wait([future], _WARN_AFTER_SECONDS).done:
        _log.warning("PyTorch's store has been silent for %g s", _WARN_AFTER_SECONDS)
        remaining = seconds - _WARN_AFTER_SECONDS
    else:
        remaining = seconds
    try:
        return future.result(remaining)
    except futures.TimeoutError:
        cause = f"it has not answered for {seconds:g} s"
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    raise PeerLostError(f"lost PyTorch's store, which rank 0 or its launcher keeps: {cause}", 0)
