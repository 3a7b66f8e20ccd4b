"""``Lockstep`` for a fixed group, where every rank is in every round."""

import contextlib
import itertools
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._collective import op_arguments
from thinwire._collective.group import Group, Work
from thinwire._errors import DecodeError, MismatchError
from thinwire.swarm import Version
from thinwire.torch import _state_tree
from thinwire.torch._swarm import _versions
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._replica import Outcome, Replica
from thinwire.torch._tensors import checksums

_LAYOUT = struct.Struct("<QdQQ??")
_OUT_OF_ORDER = "every rank must make and call its optimizers in the same order, on like models"


class _Users:
    """The optimizers on one group."""

    def __init__(self) -> None:
        self.made = 0
        self.by_identity: weakref.WeakValueDictionary[int, FixedGroup]
        self.by_identity = weakref.WeakValueDictionary()
        self.subgroups: dict[tuple[int, ...], Group | None] = {}  # By the shards of all ranks.


_users: "weakref.WeakKeyDictionary[Group, _Users]" = weakref.WeakKeyDictionary()


class _Status(NamedTuple):
    """What each rank tells the others in a round."""

    version: Version
    stepped: bool
    final: bool


class _Round(NamedTuple):
    statuses: Work
    means: list[Work]
    codec_state: _core.Mark
    """From before the round."""

    def done(self) -> bool:
        return all(work.done() for work in [self.statuses, *self.means])

    def cancel(self) -> None:
        """A collective cannot be called off, and it works on copies."""


class FixedGroup:
    """Ranks compare versions in every round. If those differ, one rank broadcasts its state.

    With a ``shard``, it uses the part of ``group`` that holds the same shard of the model.

    Ranks first announce which optimizer an exchange is for. So a rank that has finished can take
    part in the rounds of all its optimizers, by calling their ``attend``. Its argument says whether
    a round is due, or only the first comparison of versions.
    """

    def __init__(
        self, group: Group, key: str, replica: Replica, shard: str, attend: Callable[[bool], None]
    ) -> None:
        self.lock = contextlib.nullcontext()
        self.version = Version()
        self._users, self._attend = _users.setdefault(group, _Users()), attend
        self._group = _ranks_that_hold(shard, group, self._users) if shard else group
        self._key, self._replica = key, replica
        # Its own, so that neither the residuals nor a checkpoint touch other users of the group.
        self._streams = _core.Streams(group._seed, self._group.rank, self._group.size)
        self._users.made += 1
        shapes = [list(x.shape) for x in replica.common.values()]
        self._identity = _versions.digest([self._users.made, shapes])
        self._users.by_identity[self._identity] = self
        self._versions: list[Version] = []  # Of all ranks, as last heard.
        self._compared = self._announced = False

    def enter(self) -> None:
        self.version = Version(lineage=_versions.fingerprint(self._replica.save()))
        self._read(self._tell())
        self.catch_up()

    def behind(self) -> bool:
        """The first call compares versions, so that weights loaded before it reach all at once."""
        if not self._compared:
            self._compared = True
            self._read(self._tell())
        return len(set(self._versions)) > 1

    def catch_up(self) -> bool:
        """A collective. Returns whether the state of any rank has been replaced."""
        versions, self._versions = self._versions, []
        if len(set(versions)) < 2:
            return False
        # The greatest version prevails as in a swarm, but ties go to the lowest rank.
        latest = max(versions, key=lambda it: (it.work, it.step, _versions.origin_of(it)))
        source = versions.index(latest)
        state = _state_tree.broadcast(self._replica.save(), source, self._group)
        behind = versions[self._group.rank] != latest
        state["missing"] = self._broadcast_missing(state["untrained"], source, behind)
        if behind:
            self._replica.load(state)
            self.version = latest
        return True

    def latest_round(self) -> Version:
        return self.version

    def awaited(self) -> bool:
        return False

    def keep_alive(self, samples: float) -> None:
        """Ranks wait for each other until the group's timeout."""

    def wait_for_others(self) -> None:
        """For a rank that has taken its last step: returns when this optimizer's round is next."""
        while True:
            rows = self._announce(finished=True).wait().tolist()
            training = {identity for identity, finished in rows if not finished}
            identity, *others = training or {identity for identity, _ in rows}
            if others or (wanted := self._users.by_identity.get(identity)) is None:
                raise MismatchError(_OUT_OF_ORDER)
            wanted._announced = True
            if wanted is not self:
                wanted._attend(wanted._compared)
            elif self._compared:
                return
            elif self.behind():
                self.catch_up()

    def hide(self) -> None:
        """Nothing is on offer."""

    def start(self, copies: Copies, weight: float, *, final: bool = False) -> _Round:
        """Every rank counts the same, whatever its ``weight``, as under DDP's ``join``."""
        running = _Round(self._tell(weight > 0, final), [], self._streams.mark())
        if weight > 0 or any(status.stepped for status in self._read(running.statuses)):
            for (name, x), role in zip(copies.values.items(), copies.roles, strict=True):
                key = f"{self._key}/{name}"
                part, output = op_arguments.output_part(x, self._replica.codec, key, role, None)
                future = self._group._core.all_reduce(
                    [part], _core.ReduceOp.mean, streams=self._streams
                )
                running.means.append(Work(self._group, future, output.finish))
        return running

    def wait(self, running: _Round) -> Outcome:
        statuses = self._read(running.statuses)
        means = [work.wait() for work in running.means]
        if len(set(self._versions)) > 1:
            self._streams.rewind(running.codec_state)
            return Outcome(behind=True)
        usable = bool(means) and all(mean.isfinite().all() for mean in means)
        work, step, lineage = self.version
        final = all(status.final for status in statuses)
        return Outcome(Version(work + 1, step + 1, lineage), usable, final=final)

    def advance(self, version: Version) -> None:
        self.version = version

    def state_dict(self) -> dict[str, Any]:
        codecs = state_dicts.pack("Group", *self._streams.mark().save())
        return {"step": self.version.step, "codecs": state_dicts.as_tensors(codecs)}

    def version_in(self, state: Mapping[str, Any]) -> Version:
        if "step" not in state:
            raise DecodeError("the state is that of a swarm, and this is a fixed group")
        return Version(state["step"], state["step"])

    def load_codecs(self, state: Mapping[str, Any], residuals: bool) -> None:
        self._streams.load(*state_dicts.unpack(state["codecs"], "Group"), residuals)

    def resume(self, version: Version) -> None:
        """The lineage shows whether the ranks have loaded checkpoints of one state."""
        contents = _versions.digest(checksums(self._replica.common.values()))
        self.version = version._replace(lineage=contents)

    def close(self) -> None:
        self._users.by_identity.pop(self._identity, None)

    def _broadcast_missing(self, digests: Mapping[str, int], source: int, behind: bool) -> Any:
        """A collective that sends the untrained parameters in which some rank differs."""
        if not digests:
            return {}
        missing = set(self._replica.untrained.missing(digests) if behind else ())
        flags = self._group.all_reduce(np.array([it in missing for it in digests], np.uint8), "max")
        names = list(itertools.compress(digests, flags)) if self._group.rank == source else []
        return _state_tree.broadcast(self._replica.untrained.values(names), source, self._group)

    def _announce(self, *, finished: bool) -> Work:
        work: Work = self._group.all_gather(np.array([self._identity, finished]), async_op=True)
        return work

    def _tell(self, stepped: bool = False, final: bool = False) -> Work:
        if not self._announced:
            self._announce(finished=False)
        self._announced = False
        packed = _LAYOUT.pack(self._identity, *self.version, stepped, final)
        work: Work = self._group.all_gather(np.frombuffer(packed, np.uint8).copy(), async_op=True)
        return work

    def _read(self, told: Work) -> list[_Status]:
        statuses = []
        for rank, row in enumerate(told.wait()):
            identity, *version, stepped, final = _LAYOUT.unpack(row.tobytes())
            if identity != self._identity:
                raise MismatchError(f"{_OUT_OF_ORDER}, but rank {rank} differs from this one")
            statuses.append(_Status(Version(*version), stepped, final))
        self._versions = [status.version for status in statuses]
        return statuses


def _ranks_that_hold(shard: str, group: Group, users: _Users) -> Group:
    shards = tuple(group.all_gather(np.array(_versions.digest(shard))).tolist())
    if shards not in users.subgroups and len(set(shards)) > 1:
        users.subgroups[shards] = group.split(shards.index(shards[group.rank]))
    return users.subgroups.get(shards) or group
