"""Reserves distinct keys for several objects that share one group or swarm.

Ranks that create their objects in the same order get the same keys, with no communication.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

_holders: "weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[str, Any]]"
_holders = weakref.WeakKeyDictionary()


def claim(
    shared: object,
    keys_for: Callable[[int], Collection[str]],
    holder: object,
    evict: Callable[[Any], bool] = lambda earlier: False,
) -> int:
    """Reserves ``keys_for(number)`` for the first number from 1 whose keys are free.

    Args:
        shared: The group or swarm.
        keys_for: Returns the keys to try for a number.
        holder: The keys stay reserved until ``release``, or until this object is garbage-collected.
            Ranks collect garbage at different times, so pass ``shared`` itself if they must agree.
        evict: Called with the current holder of a wanted key. Returns whether that holder has now
            given the key up.

    Returns:
        The number.
    """
    holders, number = _holders.setdefault(shared, weakref.WeakValueDictionary()), 1
    while not all(map(evict, filter(None, map(holders.get, keys_for(number))))):
        number += 1
    holders.update(dict.fromkeys(keys_for(number), holder))
    return number


def release(shared: object, keys: Iterable[str], holder: object) -> bool:
    """Frees those of the keys that ``holder`` still has, and returns whether there were any."""
    holders = _holders[shared]
    return bool([holders.pop(key) for key in keys if holders.get(key) is holder])
