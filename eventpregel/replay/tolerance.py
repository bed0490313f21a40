"""What a comparison overlooks: ignored keys, and the text that a mask matches.

It only ever shapes copies that are about to be compared. It is never applied to a `Call`, a digest
or anything that is logged, so it has no say in which result a live run is served.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Final, Self, TypeAlias

import attrs

from eventpregel.core.values.digest import MADE_UP_ID
from eventpregel.core.values.trees import TAG, Tree

Names: TypeAlias = str | Iterable[str] | None
Masks: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None

MASKED: Final = "<masked>"
PAIRS: Final = ("dict", "ordereddict", "counter", "defaultdict")
_NOT_TEXT: Final = ("int", "float", "decimal", "bytes", "bytearray", "numpy", "enum")
"""These are stored as text, but a mask for digits must not hide a changed amount."""


@attrs.frozen
class Tolerance:
    keys: frozenset[str] = frozenset()
    masks: Sequence[re.Pattern[str]] = ()
    minds_settings: bool = False  # A what-if also compares a call's `changed_settings`.

    @classmethod
    def of(cls, ignore: Names = None, mask: Masks = None) -> Self:
        """From a user's `ignore=` and `mask=`, each of which is one or several."""
        keys = [ignore] if isinstance(ignore, str) else ignore or ()
        masks = [mask] if isinstance(mask, str | bytes | re.Pattern) else mask or ()
        return cls(frozenset(keys), tuple(map(compile_mask, masks)))

    def __bool__(self) -> bool:
        return bool(self.keys or self.masks)

    def apply(self, tree: Tree) -> Tree:
        """The tree without the ignored keys and fields, and with its text masked, at any depth."""
        if not self:
            return tree
        if type(tree) is str:
            return self._masked(tree)
        if type(tree) is list:
            return [self.apply(item) for item in tree]
        if type(tree) is not dict:
            return tree
        if TAG not in tree:
            return {key: self.apply(item) for key, item in tree.items() if key not in self.keys}
        if tree[TAG] in PAIRS:
            pairs = zip(tree["v"][::2], tree["v"][1::2], strict=True)
            kept = (pair for pair in pairs if type(pair[0]) is not str or pair[0] not in self.keys)
            return {**tree, "v": [part for key, item in kept for part in (key, self.apply(item))]}
        if "v" not in tree or tree[TAG] in _NOT_TEXT:
            return tree
        return {**tree, "v": self.apply(tree["v"])}

    def _masked(self, text: str) -> str:
        if MADE_UP_ID.fullmatch(text):  # It is overlooked anyway, but only while it is whole.
            return text
        for mask in self.masks:
            text = mask.sub(lambda found: found[0] and MASKED, text)
        return text


def compile_mask(mask: object) -> re.Pattern[str]:
    if not isinstance(getattr(mask, "pattern", mask), str):
        raise TypeError(f"A mask is a regular expression for text, not {mask!r}.")
    try:
        return mask if isinstance(mask, re.Pattern) else re.compile(str(mask))
    except re.error as error:
        raise ValueError(
            f"The mask '{mask}' is not a regular expression: {error}. To match a character such as"
            " ( or [ itself, put a backslash before it."
        ) from None
