"""Read a plan's JSON in bounded time and memory, whatever the file holds.

Parsed JSON takes up to 50 times the memory of its text. So the text is measured as it is read, a
piece at a time, and a file that holds more than a plan can is refused before any of it is parsed.
A plan has about 35 separators and 140 bytes for each operation. The limits on those grow with the
operations that the file lists, so that every plan of up to ``MOST_BYTES`` opens as it was saved.
"""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from shardplan.errors import ShardplanError
from shardplan.record.atomic_write import AnyPath
from shardplan.units import format_bytes

MOST_BYTES = 256 * 2**20
MOST_CONTENT = 64 * 2**20
"""The most bytes of UTF-8, without indentation."""
MOST_SEPARATORS = 10_000_000
"""The most commas, colons and opening brackets. One comes before every key and every value."""
MOST_DEPTH = 32
AGAIN = "Copy it again, or make the plan again with .plan(...).save(path)."
_GIVE_A_PLAN = "Give a file that plan.save wrote."
_PIECE = 2**20
_OPERATIONS = 100_000
"""For so many operations, the limits on content and separators are granted once more."""
_ROWS = b'\n   ["', b"\n  [["
"""How ``save`` begins a row of the table of operations, and a row of the table of reasons."""
_INDENTATION = re.compile(r"\n[ \t]+")
"""No string has any, since a string cannot hold a raw line break."""


def read(path: str) -> str:
    """The file's text without its indentation, in any encoding that ``json.loads`` takes."""
    try:
        with open(path, "rb") as file:
            operations = _listed_operations(file) if file.seekable() else 0
            encoding = json.detect_encoding(file.peek(4)[:4])
            text = io.TextIOWrapper(file, encoding, "surrogatepass")
            return "".join(_unindented(iter(lambda: text.read(_PIECE), ""), operations))
    except _TooLarge as error:
        raise ShardplanError(f"{path} is too large for a plan: {error}. {_GIVE_A_PLAN}") from None
    except UnicodeError as error:
        raise ShardplanError(f"{path} is not JSON text: {error}. {AGAIN}") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ShardplanError(f"Cannot read the plan {path}: {cause}. {_GIVE_A_PLAN}") from error


def check_size(text: str, path: AnyPath) -> None:
    """Refuse to save a plan that ``read`` would refuse."""
    try:
        list(_unindented([text], _listed_operations(io.BytesIO(text.encode()))))
    except _TooLarge as error:
        raise ShardplanError(
            f"The plan is too large to save to {path}: {error}. Run repeated layers in a "
            "lax.scan, so that the program has fewer operations."
        ) from None


def with_floats(text: str, path: AnyPath) -> Any:
    """The parsed document, with every number a float."""
    try:
        document = json.loads(text, parse_int=float)
    except RecursionError:
        raise _too_deep(path) from None
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20]
        cause = f"is not valid JSON: {error.msg} (line {error.lineno}, at {found!r})"
        if not text.strip() or (re.match(r"\s*\{", text) and text.count("{") > text.count("}")):
            cause = "is truncated: it ends before its JSON does"
        raise ShardplanError(f"{path} {cause}. {AGAIN}") from None
    level = [document]
    for _ in range(MOST_DEPTH):
        inside = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        level = list(itertools.chain.from_iterable(inside))
    if level:
        raise _too_deep(path)
    return document


class _TooLarge(Exception):
    """Its message says which limit the text exceeds."""


def _listed_operations(file: BinaryIO) -> int:
    """Count the operations that have a row in both tables, and go back to the file's start."""
    counts = [0] * len(_ROWS)
    for piece in itertools.islice(iter(lambda: file.read(_PIECE), b""), MOST_BYTES // _PIECE):
        counts = [count + piece.count(row) for count, row in zip(counts, _ROWS)]
    file.seek(0)
    return min(counts)


def _unindented(pieces: Iterable[str], operations: int) -> Iterator[str]:
    scale = 1 + operations // _OPERATIONS
    most_separators, most_content = scale * MOST_SEPARATORS, scale * MOST_CONTENT
    length = lines = separators = content = 0
    for piece in pieces:
        stripped = _INDENTATION.sub("\n", piece)
        length += len(piece)
        lines += stripped.count("\n")
        separators += sum(map(stripped.count, ",:[{"))
        content += len(stripped.encode(errors="surrogatepass"))
        if length > MOST_BYTES:
            raise _TooLarge(f"it has more than {format_bytes(MOST_BYTES)}")
        if separators > most_separators:
            raise _TooLarge(f"it has more than {most_separators:,} keys and values")
        if lines > 2 * most_separators:  # a closing bracket may have a line of its own
            raise _TooLarge(f"it has more than {2 * most_separators:,} lines")
        if content > most_content:
            raise _TooLarge(f"it has more than {format_bytes(most_content)} besides indentation")
        yield stripped


def _too_deep(path: AnyPath) -> ShardplanError:
    return ShardplanError(
        f"{path} is nested too deeply to be a plan: more than {MOST_DEPTH} levels. {_GIVE_A_PLAN}"
    )
