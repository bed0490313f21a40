"""Zeroing the unused middle of a file's b-tree pages, the one place that `secure_delete` misses.

When SQLite moves rows between pages, it leaves their old bytes between a page's cell pointers and
its cells (https://sqlite.org/fileformat.html#b_tree_pages). Deleting such a row later zeroes only
the live copy. No statement reaches the others but `VACUUM`, which stops every writer until the
whole file is rewritten: for a log of a few gigabytes, longer than a run waits. So here that space
is zeroed in place, which is safe for three reasons:

- The caller holds SQLite's write lock while the WAL is empty. So the file has the last version of
  each page, and neither a commit nor a checkpoint can change one between our read and our write.
- SQLite never reads that space, so a reader finds the same rows before, during and after.
- A kill or a power cut leaves the space partly zeroed and the cells as they were. That a write
  spares the bytes around it is what SQLite's own WAL relies on (https://sqlite.org/psow.html).
"""

import os
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Final

from eventpregel.log.database import ExecuteSql

_HEADER_BYTES: Final = {2: 12, 5: 12, 10: 8, 13: 8}
"""By the first byte of a b-tree page. The file's first page holds only the schema, and is left."""

_CELLS: Final = struct.Struct(">3xHH")  # How many cells a page has, and where they start.


def is_possible(execute: ExecuteSql) -> bool:
    """Whether a page's first byte tells that it belongs to a b-tree.

    Any other page starts with a page number, whose first byte is 0 or 1 below 2**25, unless it is
    one of the maps that `auto_vacuum` adds.
    """
    [(pages, auto_vacuum)] = execute("SELECT * FROM pragma_page_count, pragma_auto_vacuum")
    return pages < 2**25 and not auto_vacuum and sys.platform != "win32"


def unclean(fd: int, page_size: int, pages: range) -> list[int]:
    """Those of these pages, counted from 0, that have bytes in their unused space."""
    return [start // page_size for start, _ in _leftovers(fd, page_size, pages)]


def wipe(fd: int, page_size: int, pages: Iterable[int]) -> None:
    """Call it only under the write lock, with an empty WAL."""
    for page in pages:
        for start, length in _leftovers(fd, page_size, range(page, page + 1)):
            os.pwrite(fd, bytes(length), start)
    os.fsync(fd)


def _leftovers(fd: int, page_size: int, pages: range) -> Iterator[tuple[int, int]]:
    """The position and length of each unused space that is not all zeros."""
    position = pages.start * page_size
    data, zeros = os.pread(fd, len(pages) * page_size, position), memoryview(bytes(page_size))
    for page in range(0, len(data) - page_size + 1, page_size):
        if header := _HEADER_BYTES.get(data[page]):
            cells, end = _CELLS.unpack_from(data, page)
            start, end = header + 2 * cells, end or 1 << 16
            if start < end <= page_size and not data.startswith(zeros[start:end], page + start):
                yield position + page + start, end - start
