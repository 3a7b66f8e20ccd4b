"""The measuring side of the benchmarks. ``thinwire._cli`` parses arguments and prints."""
