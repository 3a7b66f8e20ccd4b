"""The demo's training text. The small model reads bytes, so any language and encoding works."""

from pathlib import Path

__all__ = ["decode", "load"]

MIN_BYTES = 2000


def load(path: str | None = None) -> bytes:
    """Loads a training text.

    Args:
        path: The file to read. The default is the language reference that comes with Python.

    Returns:
        The text as bytes.

    Raises:
        ValueError: The file is shorter than 2,000 bytes.
        OSError: The file cannot be read.
    """
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics))).encode()
    text = Path(path).read_bytes()
    if len(text) < MIN_BYTES:
        raise ValueError(f"{path} has {len(text)} bytes, and training needs at least {MIN_BYTES}")
    return text


def decode(data: bytes) -> str:
    """Decodes a text for a tokenizer, whatever its encoding and line endings.

    Args:
        data: The contents of a text file.

    Returns:
        The text, in which lines end with a line feed.

    Raises:
        ValueError: The bytes are not text.
    """
    from charset_normalizer import from_bytes

    if (text := from_bytes(data).best()) is None:
        raise ValueError("the file is not text in any known encoding")
    return "\n".join(str(text).splitlines())
