"""``compress(..., group=swarm)``: local steps between hosts that come and go.

A host's first rank keeps a mirror of the weights in host memory. A thread of its own (``peer``)
runs the rounds on that mirror, so training never waits for the network. Between two steps, ``host``
copies progress into the mirror and the rounds' results out of it.

What all hosts agree on is a ``Run``. It changes only by applying a round's ``RoundRecord``, and
always in the same way. So a host catches up by applying the records that it has missed.
"""
