"""Names from outside, made safe to show."""


def printable(text: object) -> str:
    """With escapes for whatever a terminal would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
