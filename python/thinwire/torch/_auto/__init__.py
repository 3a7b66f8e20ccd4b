"""The codec ``auto``, which picks a codec for each gradient from measured times."""
