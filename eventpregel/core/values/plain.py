"""Shows trees as plain JSON or as one line of text. It needs no classes, and goes one way only."""

import json
from collections.abc import Iterator
from typing import Any, Final

from eventpregel.core.values.trees import TAG, Tree
from eventpregel.core.values.widths import clip

_HARMLESS: Final = "\xa0\u200d"  # a space that does not break, and the joiner inside emoji
_PAIRS: Final = ("dict", "counter", "ordereddict", "defaultdict")


def class_name(tree: Tree) -> str:
    return str(tree.get("type", tree[TAG])).rpartition(":")[2].rpartition(".")[2]


def plain(tree: Tree) -> Any:
    """Ordinary JSON: an instance is its fields and a "$type"; most other tags, their content."""
    if type(tree) is list:
        return [plain(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if TAG not in tree:
        return {key: plain(item) for key, item in tree.items()}
    tag, content = tree[TAG], tree.get("v", {})
    if tag == "error":
        return {"$type": class_name(tree), "message": tree.get("message", "")}
    if tag in _PAIRS:
        return {_key(k): plain(v) for k, v in zip(content[::2], content[1::2], strict=True)}
    if tag in ("object", "described", "send", "interrupt", "command"):
        return {"$type": class_name(tree), **{key: plain(item) for key, item in content.items()}}
    if tag in ("overwrite", "numpy", "bytes", "bytearray", "timedelta"):
        return {"$type": tag, "value": plain(content)}
    if tag == "enum" and "name" not in content:  # An import knows only its value.
        return f"{class_name(tree)}({json.dumps(plain(content['value']), ensure_ascii=False)})"
    if tag == "enum":
        return f"{class_name(tree)}.{content['name']}"
    if tag == "int":
        number = int(content, 16)
        return number if number.bit_length() < 10_000 else content  # too long to print in decimal
    if tag == "str":
        return "".join(part if type(part) is str else f"\\u{part:04x}" for part in content)
    return plain(content)


def _key(tree: Tree) -> str:
    key = plain(tree)
    return key if type(key) is str else json.dumps(key, ensure_ascii=False)


def brief(tree: Tree, width: int = 80) -> str:
    """One line of at most `width` columns, with nothing in it that a terminal would act on."""
    text = ""
    for piece in _pieces(tree, width):
        text += piece
        if len(text) > width:  # Pieces are cut by characters, which may fill fewer columns.
            text = text[: max(width - 1, 0)] + "…"
            break
    return clip(printable(text), width)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """The text with control and direction characters spelled out."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c in _HARMLESS else c.encode("unicode_escape").decode()
        for c in text
    )


def _pieces(tree: Tree, width: int) -> Iterator[str]:
    """Lazily, so that a line about a huge value costs no more than one about a small one."""
    if type(tree) is list:
        yield from _joined("[", (_pieces(item, width) for item in tree), "]")
    elif type(tree) is str:
        yield json.dumps(tree[: width + 1], ensure_ascii=False)
    elif type(tree) is not dict:
        yield repr(tree)
    elif TAG not in tree:
        yield from _joined("{", (_field(k, ": ", v, width) for k, v in tree.items()), "}")
    elif tree[TAG] == "error":
        yield f"{class_name(tree)}: {tree.get('message', '')[: width + 1]}"
    elif tree[TAG] in ("object", "send", "interrupt", "command"):
        fields = tree["v"].items()
        if "content" in tree["v"] and "type" in tree["v"]:  # a message: the rest is mostly noise
            fields = [(k, v) for k, v in fields if k == "content" or (k == "tool_calls" and v)]
        yield from _joined(
            f"{class_name(tree)}(", (_field(k, "=", v, width) for k, v in fields), ")"
        )
    elif tree[TAG] in _PAIRS:
        pairs = zip(tree["v"][::2], tree["v"][1::2], strict=True)
        yield from _joined("{", (_field(_key(k), ": ", v, width) for k, v in pairs), "}")
    elif tree[TAG] in ("enum", "int"):
        yield str(plain(tree))
    else:
        yield from _joined(f"{class_name(tree)}(", [_pieces(tree.get("v"), width)], ")")


def _field(name: str, sign: str, tree: Tree, width: int) -> Iterator[str]:
    yield name + sign
    yield from _pieces(tree, width)


def _joined(opening: str, parts: Any, closing: str) -> Iterator[str]:
    yield opening
    for index, part in enumerate(parts):
        if index:
            yield ", "
        yield from part
    yield closing
