"""Both ends of catching up: what a host serves, and how another one downloads it.

Donors train on, and take no snapshot of the whole model. So each piece of a download has the
version at which it happened to be read. The receiver replays the rounds since its manifest, and
puts each piece in place when it comes to that piece's version.
"""

import contextlib
import json
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thinwire._codec.policies import TensorInfo
from thinwire._core import Codec
from thinwire._errors import Error, MismatchError
from thinwire.swarm import Swarm, Version
from thinwire.swarm._download import PendingDownload
from thinwire.swarm._offers import Offer
from thinwire.torch import _report, _state_tree
from thinwire.torch._elastic.records import RoundRecord
from thinwire.torch._elastic.run import Run
from thinwire.torch._tensors import dtype_name

_MIN_REQUEST_BYTES, _MAX_REQUEST_BYTES = 1 << 16, 1 << 24
_REQUEST_SECONDS = 0.5
"""A request grows until it takes this long. That much is lost with a donor."""
_MAX_SPANS, _MAX_DONORS = 256, 4
_RETRY_SECONDS = 0.2
STALL_SECONDS = 20
"""How long donors may keep answering without having what is asked for."""
_LOSSLESS, _EXACT = Codec("lossless"), Codec("none")


class DonorLostError(Error):
    """No donor has what was asked for, or can be reached. Another try may succeed."""


class Span(NamedTuple):
    """A range of a tensor's values."""

    name: str
    start: int
    stop: int


class Gap(NamedTuple):
    """The rounds by which a host is behind: how many, their size, and the first of them."""

    rounds: int
    nbytes: int
    records: list[RoundRecord]


def serve(swarm: Swarm, key: str, run: Run, lock: threading.Lock) -> None:
    """Answers other hosts' requests on another thread, which holds ``lock`` meanwhile."""

    def answer(query: str) -> tuple[Any, ...]:
        state: dict[str, Any] = {"version": list(run.version)}
        tensors = run.mirror.tensors()
        match json.loads(query):
            case ["rounds", version, most] if (
                missed := run.log.after(Version(*version))
            ) is not None:
                state["gap"] = len(missed), sum(it.nbytes for it in missed), _first(missed, most)
            case ["manifest"]:
                layout = {name: (dtype_name(x.dtype), list(x.shape)) for name, x in tensors.items()}
                state |= {"run": run.state(), "digests": run.mirror.digests(), "layout": layout}
            case ["values", spans] if all(name in tensors for name, _, _ in spans):
                state["values"] = [
                    _sendable(tensors[name].reshape(-1)[a:b]) for name, a, b in spans
                ]
        return _state_tree.flatten(state)

    swarm._offer(key, Offer(answer, _codec_for, lock))


def _first(records: Iterable[RoundRecord], most: int) -> list[dict[str, Any]]:
    chosen = []
    for record in records:
        if most <= 0:
            break
        chosen.append(record.to_state())
        most -= record.nbytes
    return chosen


def _sendable(flat: torch.Tensor) -> torch.Tensor:
    """In host memory. 8-bit floats become bytes, as no codec takes them."""
    return flat.cpu().view(torch.uint8) if flat.element_size() == 1 else flat.cpu()


def _codec_for(info: TensorInfo) -> Codec:
    return _LOSSLESS if info.dtype in ("float32", "float16", "bfloat16") else _EXACT


class Donors:
    """Asks other hosts. ``pause`` sleeps briefly, and raises if the caller has been closed."""

    def __init__(self, swarm: Swarm, key: str, pause: Callable[[], None]) -> None:
        self._swarm, self._key, self.pause = swarm, key, pause
        self.holds_rounds = False
        """Whether the others' rounds wait for these requests. Their training never does."""

    def start(self, donor: str, *query: object) -> PendingDownload:
        newer_than = Version(work=-1) if self.holds_rounds else None
        return self._swarm._start_download(
            self._key, newer_than, query=json.dumps(query), donor=donor
        )

    def finish(self, pending: PendingDownload) -> dict[str, Any]:
        with pending:
            while not pending.done():
                self.pause()
            try:
                download = pending.wait()
            except Error as error:
                raise DonorLostError(str(error)) from error
        if download is None:
            raise DonorLostError("the host that was asked has gone")
        answer: dict[str, Any] = _state_tree.unflatten(download.metadata, download.tensors)
        return answer

    def manifest(self, donor: str) -> dict[str, Any]:
        return self.finish(self.start(donor, "manifest"))

    def gap(self, donor: str, version: Version, most: int = _MAX_REQUEST_BYTES) -> Gap | None:
        """The rounds since ``version``, or None if the donor does not have them all."""
        if (gap := self.finish(self.start(donor, "rounds", version, most)).get("gap")) is None:
            return None
        return Gap(gap[0], gap[1], list(map(RoundRecord.from_state, gap[2])))


class Download:
    """The tensors in which this host differs from a ``manifest``, as far as they have arrived."""

    def __init__(self, manifest: Mapping[str, Any], own_digests: Mapping[str, int]) -> None:
        self.manifest, self.version = manifest, Version(*manifest["version"])
        self._names = [name for name, it in own_digests.items() if it != manifest["digests"][name]]
        if unserved := set(self._names) - manifest["layout"].keys():
            raise MismatchError(
                f"the frozen tensor {min(unserved)!r} differs from the run's, which is too large "
                "to be sent from a host that shards it: load the same base model on every host"
            )
        self._layout = {
            name: (getattr(torch, dtype), shape)
            for name, (dtype, shape) in manifest["layout"].items()
        }
        self._wanted = deque(Span(it, 0, math.prod(self._layout[it][1])) for it in self._names)
        self._pieces: defaultdict[Version, list[tuple[Span, torch.Tensor]]] = defaultdict(list)

    @property
    def last_version(self) -> Version:
        """The replay must go this far for all pieces to be in place."""
        return max(self._pieces, default=self.version)

    def fetch(self, donors: Donors, candidates: Callable[[], Sequence[str]]) -> None:
        """Gets the missing pieces from several hosts. After an error, it can be called again."""
        running: dict[str, tuple[PendingDownload, list[Span], float]] = {}
        sizes: defaultdict[str, int] = defaultdict(lambda: _MIN_REQUEST_BYTES)
        failed_at: dict[str, float] = {}
        total, received_at = self._bytes_of(self._wanted), time.monotonic()
        try:
            with _report.progress_bar("the run's weights", total, shown=total > 0) as advance:
                while self._wanted or running:
                    if not (hosts := candidates()) and not running:
                        raise DonorLostError("no host that has the run's weights is left")
                    now = time.monotonic()
                    for host in hosts:
                        is_free = host not in running and now > failed_at.get(host, 0)
                        if is_free and self._wanted and len(running) < _MAX_DONORS:
                            spans = self._take(sizes[host])
                            running[host] = donors.start(host, "values", spans), spans, now
                    donors.pause()
                    for host in [host for host, (pending, *_) in running.items() if pending.done()]:
                        pending, spans, started = running.pop(host)
                        if not self._receive(donors, pending, spans):
                            if now - received_at > STALL_SECONDS:
                                raise DonorLostError("no host has the rest of the run's weights")
                            failed_at[host] = now + _RETRY_SECONDS
                            continue
                        received_at = now
                        advance(self._bytes_of(spans))
                        if now - started < _REQUEST_SECONDS:
                            sizes[host] = min(2 * sizes[host], _MAX_REQUEST_BYTES)
        finally:
            for pending, spans, _ in running.values():
                with pending:
                    self._wanted.extend(spans)

    def _bytes_of(self, spans: Iterable[Span]) -> int:
        return sum((stop - start) * self._layout[name][0].itemsize for name, start, stop in spans)

    def _take(self, nbytes: int) -> list[Span]:
        spans: list[Span] = []
        while self._wanted and nbytes > 0 and len(spans) < _MAX_SPANS:
            name, start, stop = self._wanted.popleft()
            middle = min(stop, start + math.ceil(nbytes / self._layout[name][0].itemsize))
            if middle < stop:
                self._wanted.appendleft(Span(name, middle, stop))
            spans.append(Span(name, start, middle))
            nbytes -= self._bytes_of(spans[-1:])
        return spans

    def _receive(self, donors: Donors, pending: PendingDownload, spans: list[Span]) -> bool:
        """Keeps the pieces, or else puts their spans back. A donor may be a round behind."""
        with contextlib.suppress(DonorLostError):
            answer = donors.finish(pending)
            if "values" in answer and (version := Version(*answer["version"])) >= self.version:
                self._pieces[version] += zip(spans, answer["values"], strict=True)
                return True
        self._wanted.extend(spans)
        return False

    def fits(self, records: Sequence[RoundRecord]) -> bool:
        """Whether these rounds pass through the version of every piece."""
        return self._pieces.keys() <= {self.version, *(record.version for record in records)}

    def install_extras(self, run: Run) -> None:
        extras = {
            name: torch.empty(shape, dtype=dtype, device="cpu")
            for name in self._names
            if name in run.mirror.extras
            for dtype, shape in [self._layout[name]]
        }
        for version in self._pieces:
            self._place(version, extras)
        for name, x in extras.items():
            run.mirror.receive_extra(name, x, self.manifest["digests"][name])

    def install(self, run: Run, records: Sequence[RoundRecord]) -> None:
        """Makes ``run`` what the donors had after ``records``, which must fit."""
        self.install_extras(run)
        shared = {name: part.shared for name, part in run.mirror.slices.items()}
        run.load(self.manifest["run"])
        self._place(run.version, shared)
        for record in records:
            run.apply(record)
            self._place(run.version, shared)
        run.merged_checksums.clear()

    def _place(self, version: Version, tensors: Mapping[str, torch.Tensor]) -> None:
        for (name, start, stop), values in self._pieces.get(version, ()):
            if (x := tensors.get(name)) is not None:
                x.view(-1)[start:stop] = values.view(x.dtype)
