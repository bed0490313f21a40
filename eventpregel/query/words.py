"""The text of a value, and the words in a text, for the index and for a search alike.

SQLite's own tokenizers take a run of Chinese or Japanese for one word, or need three characters to
find anything. So words are split here, and in a script that has no spaces each character is one.
"""

import re
import unicodedata
from typing import Any, Final

from eventpregel.query.values import REPEATED

# Thai, Lao, Burmese and Khmer; kana and Han; Korean, where endings are joined to a name.
_UNSPACED: Final = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\U00020000-\U0003ffff"
)
_LETTER: Final = rf"[^\W_{_UNSPACED}]"
_IS_LETTER: Final = re.compile(_LETTER).match
_WORD: Final = re.compile(f"{_LETTER}+|[{_UNSPACED}]")
_BINARY: Final = ("bytes", "bytearray", "numpy")


def add_lines(lines: list[str], value: Any, label: str = "") -> None:
    """Add a line for each text and number in plain JSON, after its key. Keys are data too."""
    if type(value) is dict:
        kind = value.get("$type")
        if label:
            lines.append(label)
        if type(value.get("reply")) is dict and ("chunks" in value or "events" in value):
            add_lines(lines, value["reply"])  # The pieces of a stream are parts of words.
        elif kind not in _BINARY:
            for key, item in value.items():
                is_unset = kind and not item and item != 0
                if key != "$type" and key != REPEATED and not is_unset:
                    add_lines(lines, item, f"{key}: ")
    elif type(value) is list and value:
        for item in value:
            add_lines(lines, item, label)
            label = ""
    else:
        lines.append(f"{label}{value}" if type(value) in (str, int, float) else label)


def folded(text: str) -> str:
    """Without the differences of case, of width and of how an accent is composed."""
    return unicodedata.normalize("NFKC", text).casefold()


def indexed(text: str) -> str:
    """The text as FTS5's `ascii` tokenizer must get it."""
    return text if text.isascii() else " ".join(words(text))


def words(text: str) -> list[str]:
    return _WORD.findall(folded(text))


def pattern(text: str) -> re.Pattern[str]:
    """Finds the text in a folded one, with any white space for its own, and not within a word."""
    parts = folded(text).split()
    before = f"(?<!{_LETTER})" if _IS_LETTER(parts[0][0]) else ""
    after = f"(?!{_LETTER})" if _IS_LETTER(parts[-1][-1]) else ""
    return re.compile(before + r"\s+".join(map(re.escape, parts)) + after)
