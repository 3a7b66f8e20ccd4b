"""Encoding and decoding of tensors, and the policies that choose a codec for each."""
