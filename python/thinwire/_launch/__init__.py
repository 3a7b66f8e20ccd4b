"""Starts ranks on this machine, optionally on simulated hosts with capped links."""
