"""A running call of ``Swarm.average``."""

import dataclasses
import logging
from collections.abc import Sequence

from thinwire import _core
from thinwire._base.arguments import Output, export
from thinwire._codec.policies import Policy, TensorInfo, codec_for, use
from thinwire.swarm._reports import RoundMember, RoundReport, Version
from thinwire.swarm._tensors import NamedTensor

_log = logging.getLogger("thinwire")


class PendingRound:
    """A running averaging round, as returned by ``Swarm.average(async_op=True)``.

    Do not touch the round's tensors until ``wait`` or ``cancel`` has returned.
    """

    def __init__(
        self,
        core: _core.Swarm,
        tensors: Sequence[NamedTensor],
        outs: Sequence[NamedTensor] | None,
        codec: Policy,
        reply_codec: "Policy | None",
        options: _core.RoundOptions,
    ) -> None:
        if outs is not None and len(outs) != len(tensors):
            raise ValueError(f"there are {len(tensors)} tensors, and out has {len(outs)}")
        self._core, self._tensors, self._codec = core, tensors, codec
        self._outputs = [Output(each.x) for each in outs or tensors]
        self._report: RoundReport | None = None

        def choose_codecs(policy: Policy) -> list[_core.Codec]:
            return [
                codec_for(x, policy, name, role, position=position, encoding=False)
                for position, (x, name, role) in enumerate(tensors)
            ]

        parts = [
            (export(x), each, name or "", out.export())
            if outs
            else (out.export(), each, name or "", None)
            for (x, name, _), each, out in zip(
                tensors, choose_codecs(codec), self._outputs, strict=True
            )
        ]
        replies = None if reply_codec is None else choose_codecs(reply_codec)
        self._pending = core.average(parts, options, replies)

    def done(self) -> bool:
        """Check whether the round has ended, without blocking.

        Returns:
            True if the round has ended, with or without an error.
        """
        return self._pending.done()

    def wait(self) -> RoundReport:
        """Wait for the round to end. Ctrl-C interrupts the wait, but leaves the round running.

        Returns:
            The round's report.

        Raises:
            TimeoutError: No group formed within the round's ``timeout``.
            MismatchError: The other peers have different tensors, codecs or options.
            Error: The round was cancelled, the swarm was closed, or 10 attempts failed.
        """
        if self._report is None:
            encoded, replies, members, version, *rest = self._core.wait(self._pending)
            members = tuple(RoundMember(*member) for member in members)
            self._report = RoundReport(members, version and Version(*version), *(*rest, replies))
            for output in self._outputs:
                output.finish()
            for failure in self._report.failures:
                _log.info("a round was tried again, as %s", failure)
            self._notify_observers(encoded)
        return self._report

    def cancel(self) -> None:
        """End the round now. ``wait`` then raises ``Error``, unless the round had committed."""
        self._pending.cancel()

    # Only the finished round shows which parts this peer encoded, and which it reduced unencoded.
    def _notify_observers(self, encoded: Sequence[tuple[int, int, int]]) -> None:
        for position, index, size in encoded if callable(self._codec) else ():
            info = TensorInfo.of(*self._tensors[position], position)
            use(self._codec, dataclasses.replace(info, part_index=index, part_size=size))
