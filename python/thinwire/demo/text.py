"""What the demo learns from. The model reads bytes, so any language and encoding will do."""

from pathlib import Path

__all__ = ["load"]

SHORTEST = 2000


def load(path: str | None = None) -> bytes:
    """The file's bytes, or by default the language reference that comes with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics))).encode()
    text = Path(path).read_bytes()
    if len(text) < SHORTEST:
        raise ValueError(f"{path} has {len(text)} bytes, and training needs at least {SHORTEST}")
    return text
