"""A running download of another peer's state."""

import logging

from thinwire import _core
from thinwire._errors import Error
from thinwire.swarm._offers import decode_snapshot
from thinwire.swarm._reports import Download, Version

_log = logging.getLogger("thinwire")


class PendingDownload:
    """A running download. As a context manager, it cancels the download on exit."""

    def __init__(self, core: _core.Swarm, pending: _core.Pending) -> None:
        self._core, self._pending = core, pending

    def done(self) -> bool:
        return self._pending.done()

    def wait(self) -> Download | None:
        """Waits for the download, with the result and errors of ``Swarm.download_state``."""
        snapshot, exhausted, donor, failures, *rest = self._core.wait(self._pending)
        for failure in failures:
            _log.info("a donor failed: %s", failure)
        if snapshot is None:
            if exhausted:
                raise Error(f"no donor delivered its state: {'; '.join(dict.fromkeys(failures))}")
            return None
        metadata, tensors = decode_snapshot(snapshot)
        return Download(metadata, tensors, Version(*snapshot.version), donor, failures, *rest)

    def __enter__(self) -> "PendingDownload":
        return self

    def __exit__(self, *_: object) -> None:
        self._pending.cancel()
