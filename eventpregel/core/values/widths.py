"""Measuring text in a terminal's columns: a CJK character takes two, and a combining mark none.

`wcwidth` is slow to load, so ASCII is measured without it.
"""


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    import wcwidth

    return wcwidth.width(text, control_codes="ignore")


def pad(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def clip(text: str, width: int) -> str:
    """At most `width` columns, ending in an ellipsis if cut. No character is cut from its marks."""
    if text.isascii():
        return text if len(text) <= width else text[: max(width - 1, 0)] + "…"
    if 2 * len(text) <= width:
        return text
    import wcwidth

    kept: list[str] = []
    used = 0
    for character in wcwidth.iter_graphemes(text):
        used += width_of(character)
        if used > width:
            return "".join(kept) + "…"
        if used < width:
            kept.append(character)
    return text
