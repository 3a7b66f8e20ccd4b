"""The demo's training text. The model reads bytes, so any language and encoding works."""

from pathlib import Path

__all__ = ["load"]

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
