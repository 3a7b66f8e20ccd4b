"""Groups of ranks, their collectives, and how a process joins a group."""
