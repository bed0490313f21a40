"""The JSON Lines files that leave the log, exports and seals: a header, records and a footer."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, Final, TypeAlias

import orjson

from eventpregel.core.errors import CorruptLogError, LogError
from eventpregel.log import files
from eventpregel.log.database import FORMAT_VERSION, Database

File: TypeAlias = str | os.PathLike[str] | IO[str]

_VERSIONS: Final = {"export": FORMAT_VERSION, "seal": 1}
"""The version that each kind of file is written in. Earlier ones are read too."""


def line(**fields: object) -> str:
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE).decode()


def header(kind: str, **fields: object) -> str:
    return line(format=f"eventpregel-{kind}", version=_VERSIONS[kind], **fields)


def footer(kind: str, **fields: object) -> str:
    return line(end=f"eventpregel-{kind}", **fields)


def refuse_target(target: File, *sources: File) -> None:
    """Never write over a file that is needed, such as the key that signs what is written."""
    paths = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
    if isinstance(target, str | os.PathLike) and files.is_among(target, paths):
        raise LogError(f"Will not write over {target}, which is being read. Choose another.")


@contextmanager
def writing(database: Database, target: File) -> Iterator[Callable[[str], object]]:
    """Write to an open file, or to a path that gets all of the text or stays as it was."""
    try:
        if not isinstance(target, str | os.PathLike):
            yield target.write
        elif _is_log(database, target):
            raise LogError(f"Will not write over {target}: it belongs to a log. Choose another.")
        elif os.path.exists(target) and not os.path.isfile(target):  # Such as a pipe.
            with open(target, "w", encoding="utf-8", newline="\n") as file:
                yield file.write
        else:
            path = os.path.realpath(target)
            with (
                files.drafted(path) as draft,
                open(draft, "x", encoding="utf-8", newline="\n", opener=files.private) as file,
            ):
                files.copy_access(path, file.fileno())
                yield file.write
                file.flush()
                os.fsync(file.fileno())
    except BrokenPipeError:
        raise  # Not a fault: the reader has seen enough.
    except (OSError, UnicodeError) as error:
        raise LogError(f"Cannot write {_name(target)}: {_reason(error)}.") from error


class JsonLinesReader:
    """One pass over such a file, however it was saved again. Errors name the current line."""

    def __init__(self, database: Database, source: File, kind: str) -> None:
        self.name, self.number = _name(source), 0
        self._kind = kind
        self._texts = self._read(database, source)

    def close(self) -> None:
        self._texts.close()

    def header(self) -> dict[str, Any]:
        try:
            fields = orjson.loads(next(self._texts, ""))
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or fields.get("format") != f"eventpregel-{self._kind}":
            raise LogError(
                f"{self.name}, line {self.number or 1}: this is not the header of an eventpregel"
                f" {self._kind}. Check the path, and that the file is whole."
            )
        self.require(fields, version=int)
        if not 1 <= fields["version"] <= (newest := _VERSIONS[self._kind]):
            raise LogError(
                f"{self.name}, line {self.number}: this {self._kind} has format version"
                f" {fields['version']}, and this eventpregel reads up to {newest}."
                " Upgrade eventpregel."
            )
        return fields

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each record's text and fields, up to the footer, which is left in `self.footer`."""
        for text in self._texts:
            try:
                fields = orjson.loads(text)
            except ValueError:
                raise self.fault("this is not valid JSON") from None
            if not isinstance(fields, dict):
                raise self.fault("this is not a JSON object")
            if fields.get("end") == f"eventpregel-{self._kind}":
                self.footer = fields
                if next(self._texts, None) is not None:
                    raise self.fault("there is more after the footer")
                return
            yield text, fields
        raise self.fault("the file ends here, before its footer")

    def require(self, fields: dict[str, Any], /, **types: type) -> None:
        for key, wanted in types.items():
            if type(fields.get(key)) is not wanted:
                raise self.fault(f"the field {key!r} is missing or of the wrong type")

    def fault(self, what: str) -> CorruptLogError:
        return CorruptLogError(
            f"{self.name}, line {self.number}: {what}. The {self._kind} was cut or edited: restore"
            " it, or make it again."
        )

    def _read(self, database: Database, source: File) -> Generator[str, None, None]:
        try:
            with ExitStack() as opened:
                if isinstance(source, str | os.PathLike):
                    if _is_log(database, source):
                        raise LogError(f"{source} is a log, not an eventpregel {self._kind}.")
                    raw: Any = opened.enter_context(open(source, "rb"))
                    if raw.peek(2).startswith(files.GZIP):
                        raw = opened.enter_context(gzip.open(raw))
                    encoding = json.detect_encoding(raw.peek(4)[:4])
                    source = opened.enter_context(io.TextIOWrapper(raw, encoding, "replace"))
                yield from self._split(source)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise self.fault("the compressed data is damaged") from error
        except (OSError, UnicodeError) as error:
            raise LogError(f"Cannot read {self.name}: {_reason(error)}.") from error

    def _split(self, lines: Iterable[str]) -> Iterator[str]:
        indented: list[str] = []  # A formatter such as jq spreads one record over many lines.
        for number, raw in enumerate(lines, 1):
            text = raw.removeprefix("\ufeff").strip()
            if indented:
                indented.append(text)
                if raw.startswith("}"):
                    yield " ".join(indented)
                    indented.clear()
            elif text:
                self.number = number
                if text == "{":
                    indented.append(text)
                else:
                    yield text
        if indented:
            yield " ".join(indented)


def _is_log(database: Database, path: files.Path) -> bool:
    # Its own files first: `is_database` would open the lock file, and could drop the locks on it.
    is_own = os.path.realpath(path) in database.files or files.is_among(path, database.files)
    return is_own or files.is_database(path)


def _name(file: File) -> str:
    if isinstance(file, str | os.PathLike):
        return files.shown(file)
    return str(getattr(file, "name", "the file"))


def _reason(error: OSError | UnicodeError) -> str:
    if isinstance(error, UnicodeError):
        return "it must be opened as UTF-8"
    return f"{error.strerror or error}. Check the path, its folder and their permissions"
