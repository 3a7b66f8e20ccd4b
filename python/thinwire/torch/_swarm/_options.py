"""The options of ``Swarm.average`` that the optimizers pass on."""

ROUND_OPTIONS = (
    "min_group_size",
    "quorum",
    "matchmaking_time",
    "timeout",
    "reply_codec",
    "part_bytes",
)
"""These leave all peers with one state."""
