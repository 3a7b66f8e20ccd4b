"""The thread that takes part in a run's rounds, beside the training of one host."""

import atexit
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from thinwire._errors import Error, MismatchError
from thinwire.swarm import RoundReport, Swarm
from thinwire.torch import _report
from thinwire.torch._auto.decision import Decision
from thinwire.torch._elastic import transfer
from thinwire.torch._elastic.catch_up import CatchUp
from thinwire.torch._elastic.grants import Grants
from thinwire.torch._elastic.mirror import MirroredSlice, SwarmRound
from thinwire.torch._elastic.presence import ClosedError, Presence, Standing
from thinwire.torch._elastic.records import Note, RoundRecord
from thinwire.torch._elastic.repairs import Repairs
from thinwire.torch._elastic.run import Kind, Run
from thinwire.torch._elastic.tally import Tally
from thinwire.torch._local.explanation import Headlines
from thinwire.torch._local.plan import time_arithmetic
from thinwire.torch._swarm import versioning
from thinwire.torch._swarm.key_claim import KeyClaim

_ROUND_OPTIONS: dict[str, Any] = {"matchmaking_time": 10, "timeout": 30, "keep_replies": True}
_TOKEN_WEIGHT = 2.0**-20
"""Scales the weights of rounds that have no new steps, so that they add no work to the version."""
_LONG_SOLO = 32
"""So many steps alone are worth asking for dense rounds."""
_IDLE_PERIOD, _RETRY_SECONDS, _SLEEP_SECONDS = 1, 0.25, 0.05
_SLOWDOWN_FOR_DOWNLOADS = 3
"""Rarer rounds leave a newcomer more of the links, and less to replay."""
_PATIENCE = 300
"""The seconds for which rounds may keep failing while the host waits to join or to sync."""
_MAX_SIGNS = 32

_log = logging.getLogger("thinwire")


class Peer:
    """Runs the rounds, catches up and serves other hosts.

    Hold ``lock`` to touch the ``run`` or its mirror. It is never held across the network.
    """

    def __init__(
        self, swarm: Swarm, claim: KeyClaim, run: Run, tally: Tally, grants: Grants
    ) -> None:
        self.run, self.grants, self._claim, self._tally = run, grants, claim, tally
        self.lock = threading.Lock()
        self.has_joined, self.has_synced = threading.Event(), threading.Event()
        self.error: Exception | None = None
        self.decision: Decision | None = None
        self.signs: deque[tuple[list[bytes], int]] = deque(maxlen=_MAX_SIGNS)
        """For ``StepScale``: the members' samples in a round, and the steps that it stands for."""
        self.hosts = 0
        """How many were in the last round, or 1 while this host is alone."""
        self.effective_hosts = 1.0
        """Hosts of unequal weights average out as much noise as so many equal ones would."""
        self.next_slices: list[MirroredSlice] = []
        self.due_at = 0.0
        """When the round of ``next_slices`` will read them."""

        self._presence = Presence(swarm, claim.key, self._standing)
        self._catch_up = CatchUp(run, self._presence, self.lock, self._replay, self._drop_unsent)
        self._repairs = Repairs(run, self._presence, self._catch_up)
        self._thread = threading.Thread(target=self._main, name="thinwire-rounds", daemon=True)
        self._headlines, self._speeds = Headlines(), time_arithmetic(torch.device("cpu"))
        self._is_new, self._is_syncing, self._is_alone = True, False, False
        self._steps_at_sync = self._counted_solo = 0
        self._known: set[str] = set()
        """The hosts that were there for the last round. Any other makes the next start at once."""
        self._has_missed_dense = False
        """Whether a round that was to send this host's solo steps may not have done so."""
        self._round_seconds = self._round_at = 0.0
        self._failing_since: float | None = None

    @property
    def seconds_per_round(self) -> float:
        plan = self.run.pace.plan
        return max(plan.stride * self.run.pace.step_seconds if plan else 0, self._round_seconds)

    def start(self) -> None:
        swarm, key = self._presence.swarm, self._presence.key
        self._presence.report()
        transfer.serve(swarm, key, self.run, self.lock)
        self.grants.owns_stream = not self._presence.others(fresh=True)
        atexit.register(self.close)  # The interpreter must not end while the thread is in PyTorch.
        self._thread.start()

    def stop(self) -> None:
        """Makes the thread leave the run soon. It does not wait, so a finalizer may call it."""
        self._presence.closed.set()

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        self._claim.release()

    def begin_sync(self) -> None:
        """Call this with ``lock`` held and the mirror up to date, and wait for ``has_synced``."""
        if not self._presence.closed.is_set():
            self.has_synced.clear()
            self._is_syncing = True
            self._presence.report_soon()

    def grant_if_alone(self) -> None:
        """Call this with ``lock`` held."""
        if self._is_alone:
            self.grants.grant_alone(self.run.counts.stream_end)

    # The thread

    def _main(self) -> None:
        try:
            with torch.no_grad():
                while True:
                    self._try_next_action()
        except Exception as error:
            # Closing the swarm makes any call on it fail. The host then trains on alone.
            if self._presence.swarm._is_open and not isinstance(error, ClosedError):
                self.error = error
        finally:
            with self.lock:
                self.stop()
                self.hosts, self.effective_hosts, self.next_slices = 1, 1, []
            atexit.unregister(self.close)
            with contextlib.suppress(Error, ValueError):
                self._claim.release()
            self.has_joined.set()
            self.has_synced.set()

    def _try_next_action(self) -> None:
        began = time.monotonic()
        try:
            self._next_action()
        except transfer.DonorLostError as error:
            _log.info("catching up is tried again: %s", error)
            if time.monotonic() - began > _PATIENCE / 4:  # A download that stalls ends sooner.
                self._failing_since = None
            self._retry_later(error)

    def _retry_later(self, error: Error) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        is_awaited = self._is_syncing or not self.has_joined.is_set()
        if is_awaited and time.monotonic() - self._failing_since > _PATIENCE:
            raise Error(f"this host sees the others, but cannot train with them: {error}")
        self._presence.pause(_RETRY_SECONDS)
        self._presence.others(fresh=True)

    def _next_action(self) -> None:
        others = self._presence.active()
        self._known &= others.keys()
        self._set_alone(not others)
        if not others:
            self.has_joined.set()
            if self._is_ready_to_sync():
                self._end_sync()
            self._presence.pause(_SLEEP_SECONDS)
        elif any(progress.version > self.run.version for progress in others.values()):
            self._round_seconds, self.next_slices = 0, []
            self._catch_up.follow(self._standing().solo_work)
            self._schedule_next_round(time.monotonic())
        elif others.keys() - self._known or self._is_ready_to_sync():
            self._take_part()
        elif (left := self.due_at - time.monotonic()) > 0:
            self._presence.pause(min(left, _SLEEP_SECONDS))
        else:
            self._take_part()

    def _set_alone(self, is_alone: bool) -> None:
        with self.lock:
            steps = self._tally.steps
            self._tally.solo_steps += (steps - self._counted_solo) * self._is_alone
            self._counted_solo, self._is_alone = steps, is_alone
        if is_alone:
            self.effective_hosts, self.next_slices = 1, []
            self._round_seconds, self._failing_since = 0, None
            self._announce_hosts(1)

    def _is_idle(self) -> bool:
        return self.has_joined.is_set() and self._tally.is_idle

    def _is_ready_to_sync(self) -> bool:
        """It waits even for a host that is downloading, which would find nobody left."""
        return self._is_syncing and self._presence.are_all_finishing()

    def _take_part(self) -> None:
        self._known |= self._presence.active().keys()
        known_hosts = len(self._presence.others()) + 1
        with self.lock:
            kind, steps, self.next_slices = self.run.kind, self._tally.steps, []
            note = self._note(steps, known_hosts)
            weight = self._weight(kind, note)
            tensors = self.run.next_round(contributes=weight > 0)
            read_at = [part.read_at for part in tensors.parts]
        if (report := self._average(tensors, weight, note)) is None:
            return
        record, own_id = RoundRecord.of(report), self._presence.swarm.id
        is_left_out = own_id in report.left_out
        with self.lock:
            self._tally.reported_steps = steps
            is_void = self._apply(record, None if is_left_out else tensors)
            if weight and not is_void:
                for part, step in zip(tensors.parts, read_at, strict=True):
                    part.sent_at = step
            if is_left_out:
                self._repairs.after_non_finite()
        self._is_new, self._failing_since, self._round_at = False, None, time.monotonic()
        self._round_seconds = 0 if report.failures else report.exchange_time
        self._has_missed_dense = kind is not Kind.PROBE and (self._has_missed_dense or is_void)
        if is_void:
            self._repairs.after_void_round(record, note)
        elif note.wants_probe or (kind is Kind.CLOSING and self._is_syncing):
            self._repairs.even_out_extras(record, note)
        if self.run.is_settled:
            if not self._has_missed_dense:
                self._tally.solo_steps = 0
            self.has_joined.set()
        self._announce_hosts(len(record.ids))
        self._schedule_next_round(self._round_at - report.exchange_time + self._period(record))

    def _note(self, steps: int, known_hosts: int) -> Note:
        tally, run = self._tally, self.run
        (signs_turn, signs), (digest, is_damaged) = tally.signs, run.digest_and_damage()
        is_back = tally.solo_steps >= _LONG_SOLO and run.is_settled
        return Note(
            digest=digest,
            extras_digest=versioning.digest([it.digest for it in run.mirror.extras.values()]),
            step=steps + tally.step_offset,
            stream_end=self.grants.stream_end,
            resumed_samples=tally.resumed_samples,
            samples=tally.unreported_samples(steps),
            wanted_samples=self.grants.wanted,
            solo_steps=tally.solo_steps,
            known_hosts=known_hosts,
            step_seconds=tally.step_seconds,
            round_seconds=self._round_seconds,
            pass_seconds=self._speeds[0],
            product_seconds=self._speeds[1],
            wants_probe=self._is_new or is_back,
            is_damaged=is_damaged,
            is_syncing=self._is_ready_to_sync(),
            is_idle=self._is_idle() and not self._is_syncing,
            signs=signs if signs_turn == run.counts.turn else b"",
        )

    def _weight(self, kind: Kind, note: Note) -> float:
        """The samples behind this host's progress in the round's slices."""
        tally, parts, plan = self._tally, self.run.next_slices(), self.run.plan
        if kind is Kind.PROBE:
            return _TOKEN_WEIGHT
        if note.wants_probe or not parts or plan is None:
            return 0
        steps = sum(part.read_at - part.sent_at for part in parts) / len(parts)
        weight = steps * tally.samples_per_step / plan.fragments
        # The later passes of a sync have no new steps, and send what the first has left.
        if not weight and self.run.counts.final_rounds and tally.steps > self._steps_at_sync:
            return _TOKEN_WEIGHT * (tally.samples_per_second or 1)
        return weight

    def _average(self, tensors: SwarmRound, weight: float, note: Note) -> RoundReport | None:
        """Returns None if there was no round."""
        pending = tensors.average(
            self._presence.swarm,
            weight,
            lambda info: tensors.codecs[str(info.key)],
            key=self._presence.key,
            version=self.run.version,
            note=note.pack(),
            part_bytes=self.run.part_bytes(tensors),
            **_ROUND_OPTIONS,
        )
        try:
            while not pending.done() and self._presence.active():
                self._presence.pause()
        finally:
            is_abandoned = not pending.done()
            pending.cancel()
        try:
            report = pending.wait()
        except MismatchError as error:
            self._repairs.after_mismatch(error)
        except Error as error:
            # A round also times out while it waits for a host that replays slowly.
            versions = [progress.version for progress in self._presence.active().values()]
            if not is_abandoned and self.run.version in versions:
                _log.warning("a round has failed, and is tried again: %s", error)
                self._retry_later(error)
        else:
            _log.debug(
                "%s round with %d members: %.3f s of search, %.3f s of exchange",
                self.run.kind.name,
                len(report.members),
                report.search_time,
                report.exchange_time,
            )
            if not report.behind:
                return report
            self._presence.pause()
            self._presence.others(fresh=True)
        self._round_seconds = 0
        self._schedule_next_round(time.monotonic())
        return None

    def _replay(self, record: RoundRecord) -> None:
        """This host may have been in the round, and have failed or restarted before it knew."""
        parts, own_ids = self.run.next_slices(), (self._presence.swarm.id, self._tally.earlier_id)
        self._has_missed_dense |= self.run.kind is Kind.DENSE
        is_void = self._apply(record)
        for host, weight, note in zip(record.ids, record.weights, record.notes, strict=True):
            if host == self._presence.swarm.id:
                self._tally.reported_steps += note.samples // self._tally.samples_per_step
            if host in own_ids and weight and not is_void:
                for part in parts:
                    part.drop_unsent()

    def _apply(self, record: RoundRecord, tensors: SwarmRound | None = None) -> bool:
        """Applies a round, with ``lock`` held. Returns whether it was void."""
        run, own_id, plan = self.run, self._presence.swarm.id, self.run.pace.plan
        outcome = run.apply(record, tensors)
        self._tally.follow(run.counts.step, run.counts.samples)
        self.grants.follow_round(record, outcome.grants, own_id)
        self._follow_scale(record)
        if outcome.ends_sync and self._is_syncing:
            for part in run.mirror.slices.values():
                part.show_shared()
            self._end_sync()
        is_stale = run.pace.plan is not plan or self.decision is None
        if is_stale and (decision := run.pace.decision(run.counts.step)):
            self.decision = decision
            if run.counts.step and not self._presence.is_downloading:
                self._headlines.show(decision)
        return outcome.is_void

    def _follow_scale(self, record: RoundRecord) -> None:
        signs = [note.signs for note in record.notes if note.signs]
        if len(signs) > 1 and any(weights := record.weights) and (plan := self.run.pace.plan):
            self.signs.append((signs, plan.stride))
            hosts = sum(weights) ** 2 / sum(weight**2 for weight in weights)
            self.effective_hosts += (hosts - self.effective_hosts) / 4

    def _period(self, record: RoundRecord) -> float:
        """The time from the start of that round to the start of the next."""
        if self.run.kind is not Kind.PLANNED or (plan := self.run.plan) is None:
            return 0
        period = plan.stride * self.run.pace.step_seconds
        if self._presence.has_downloaders():
            period *= _SLOWDOWN_FOR_DOWNLOADS
        is_resting = self.run.counts.step and not any(note.samples for note in record.notes)
        return max(period, _IDLE_PERIOD) if is_resting and not any(record.weights) else period

    def _schedule_next_round(self, due_at: float) -> None:
        with self.lock:
            self.next_slices, self.due_at = self.run.next_slices(), due_at

    def _end_sync(self) -> None:
        self._is_syncing, self._steps_at_sync = False, self._tally.steps
        self._presence.report_soon()
        self.has_synced.set()

    def _drop_unsent(self) -> None:
        for part in self.run.mirror.slices.values():
            part.drop_unsent()
        self._tally.follow(self.run.counts.step, self.run.counts.samples, exactly=True)
        self._is_new, self.grants.stream_end = True, 0

    # Reports

    def _announce_hosts(self, hosts: int) -> None:
        before, self.hosts = self.hosts, hosts
        if hosts == before:
            return
        if hosts > 1:
            _report.log.info("%d hosts are training, at step %d.", hosts, self._tally.step)
        elif before:
            _report.log.info(
                "no other host answers, so this one goes on alone. If they are still running, "
                "check the network: they are dialled again until they answer."
            )
        elif address := self._presence.swarm.address:
            _report.log.info("this host trains alone until others join it at %s.", address)

    def _standing(self) -> Standing:
        tally, run = self._tally, self.run
        state = "waiting in sync" if self._is_syncing else "alone" if self._is_alone else "training"
        status: Mapping[str, Any] = {
            "state": "catching up" if self._presence.is_downloading else state,
            "step": tally.step,
            "samples": tally.samples,
            "step_seconds": tally.step_seconds,
            "bytes_per_second": run.pace.bytes_per_second,
            "round_seconds": self._round_seconds,
            "seconds_since_round": time.monotonic() - self._round_at if self._round_at else None,
        }
        solo_work = tally.solo_steps * tally.samples_per_step
        is_finishing = self._is_syncing or self._is_idle()
        return Standing(run.version, solo_work, tally.samples_per_second, is_finishing, status)
