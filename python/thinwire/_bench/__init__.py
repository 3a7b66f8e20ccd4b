"""Measures benchmarks. ``thinwire._cli`` parses their arguments."""
