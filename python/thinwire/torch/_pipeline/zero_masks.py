"""Keeps a gradient's zeros, such as those of padded positions, exactly zero between two stages.

The sender tells the receiver where the zeros are, in a zlib-compressed bitmap called a mask. The
mask's length is sent first, so the receiver cannot post both receives at once. Masks therefore use
a separate group, where they do not disturb the order of the tensors.
"""

import zlib
from concurrent.futures import Future

import numpy as np
import torch

from thinwire._base.arguments import as_codec
from thinwire._codec.policies import Policy
from thinwire._collective.group import Group, Work
from thinwire._core import Codec
from thinwire.torch import _zeros
from thinwire.torch._distributed import threads


class ZeroMasks:
    """Sends and receives the masks of a pipeline's gradients.

    The constructor is a collective. ``policy`` is the policy for the gradients that this rank
    sends.
    """

    def __init__(self, pipeline: Group, policy: Policy) -> None:
        group = pipeline.split(0)
        assert group is not None
        self.group = group
        needs_masks = callable(policy) or not _zeros.preserves_zeros(as_codec(policy))
        self._sends_masks = group.all_gather(np.array(needs_masks))
        """For each rank, whether that rank sends a mask with every gradient."""
        self._last_receives: dict[int, Future[bytes]] = {}
        """The latest receive from each rank. The next receive waits for it, to keep the order."""

    def send(self, gradient: torch.Tensor, codec: Codec, dst: int) -> list[Work]:
        """Starts sending the gradient's mask. The mask is empty if no zeros need restoring."""
        if not self._sends_masks[self.group.rank]:
            return []
        exact = _zeros.preserves_zeros(codec) or gradient.numel() == 0
        bitmap = None if exact else _zeros.make_zero_bitmap(gradient.detach())
        _synchronize(gradient)
        mask = zlib.compress(bitmap.numpy().data, 1) if bitmap is not None and bitmap.any() else b""
        messages = [np.array(len(mask)), np.frombuffer(mask, np.uint8)][: 2 if mask else 1]
        return [self.group.send(message, dst, async_op=True) for message in messages]

    def recv(self, src: int) -> Future[bytes] | None:
        """Starts receiving a mask, or returns None if ``src`` sends no masks.

        The receive runs on its own thread, so that the sender need not wait until this stage asks
        for the result.
        """
        if not self._sends_masks[src]:
            return None
        previous, future = self._last_receives.get(src), Future[bytes]()
        self._last_receives[src] = future

        def receive() -> None:
            try:
                if previous is not None:
                    previous.result()
                mask = np.empty(self.group.recv(np.array(0), src), np.uint8)
                future.set_result(self.group.recv(mask, src).tobytes() if mask.size else b"")
            except Exception as error:
                future.set_exception(error)

        threads.start("zeros", receive)
        return future


def restore_zeros(gradient: torch.Tensor, mask: Future[bytes]) -> None:
    if compressed := mask.result():
        _zeros.clear(gradient, np.frombuffer(zlib.decompress(compressed), np.uint8).copy())
        _synchronize(gradient)  # This function may run on any thread, and so on any CUDA stream.


def _synchronize(x: torch.Tensor) -> None:
    if x.is_cuda:
        torch.cuda.current_stream(x.device).synchronize()
