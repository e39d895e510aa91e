"""Read a MovieLens ratings file: u.data, ratings.dat or ratings.csv, in UTF-8.

Run as a script, it prints a summary of the file named.
"""

from __future__ import annotations

import csv
import itertools
import re
import sys
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_RATING = 5
_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_COLUMN_NAMES = (
    ("user", "userid", "uid"),
    ("movie", "movieid", "item", "itemid", "iid"),
    ("rating", "ratings", "score", "stars"),
)
_TITLE_LINES = 20
_WHOLE = re.compile(r"\+?\d+(?:[.,]0{1,2}|[.,]\d+[eE]\+?\d\d?)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\1\d{3})*")
_BINARY = re.compile(r"[\x00-\x08]")
# Spreadsheets also start a cell with "#", for an error: #N/A, #DIV/0!, #NAME? or a row of them.
_COMMENT = re.compile(r"\s*(```|#(?!N/[AV]|[A-Z/0]+[!?]|#+[\t;,]))")
_DECIMAL = re.compile(r"\+?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")


class RatingsError(ValueError):
    """The file cannot be read. The message names it and, where there is one, the line."""


class Ratings(NamedTuple):
    users: np.ndarray
    movies: np.ndarray
    ratings: np.ndarray


class _Layout(NamedTuple):
    separator: str
    columns: tuple[int, ...]  # Of the user, the movie and the rating.
    width: int
    header: list[str] | None


def read_ratings(path: str | Path) -> Ratings:
    """The user id, movie id and rating of each line, in the file's order."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            return _read_rows(_content_lines(file), path)
    except OSError as error:
        raise RatingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        if "unexpected end of data" in str(error):
            raise RatingsError(
                f"{path} ends in the middle of a UTF-8 character. If it was cut short, "
                "copy it again or delete its last line. Otherwise save it as UTF-8."
            ) from None
        raise RatingsError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8). "
            "Unpack it if it is an archive."
        ) from None


def _content_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, less the empty rows."""
    for number, line in enumerate(lines, 1):
        if _BINARY.search(line):
            raise UnicodeError("control characters")
        line = unicodedata.normalize("NFKC", line).strip("\ufeff\x1a\n")
        if line.strip(' \t,;:|"'):
            yield number, line


def _fields(line: str, separator: str) -> list[str]:
    if separator == " ":
        fields = line.split()
    elif '"' in line and len(separator) == 1 and len(line) < csv.field_size_limit():
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        fields = line.split(separator)
    fields = [field.strip().strip("\"'") for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _layout(line: str) -> _Layout | None:
    """The layout that a header or a first row of data shows. None for a title or a comment."""
    for separator in _SEPARATORS:
        fields = _fields(line, separator)
        # "User ID", "user_id" and "user_id:token" are all "userid".
        names = [re.sub(r"[:(].*|[^a-z]", "", field.lower()) for field in fields]
        found = [[i for i, name in enumerate(names) if name in known] for known in _COLUMN_NAMES]
        if all(found) and not (separator == " " and _COMMENT.match(line)):
            return _Layout(separator, tuple(f[0] for f in found), len(fields), fields)
        # Two numbers are enough, so that a damaged first row is reported and not skipped.
        numbers = sum(bool(_DECIMAL.fullmatch(f) or _GROUPED.fullmatch(f)) for f in fields)
        if numbers >= 2 and 2 * numbers >= len(fields) and not _COMMENT.match(line):
            return _Layout(separator, (0, 1, 2), 3 if len(fields) == 3 else 4, None)
    return None


def _read_rows(lines: Iterator[tuple[int, str]], path: str | Path) -> Ratings:
    top = list(itertools.islice(lines, _TITLE_LINES))
    if not top:
        raise RatingsError(f"{path} is empty.")
    start = next((i for i, (_, line) in enumerate(top) if _layout(line)), 0)
    first, line = top[start]
    if not (layout := _layout(line)):
        raise RatingsError(
            f"{path}, line {first}: expected a header that names the user, movie and rating "
            f"columns, or those three as numbers. Found: {line.strip()[:80]!r}"
        )
    users, movies, ratings = array("q"), array("q"), array("f")
    for number, line in itertools.chain(top[start:], lines):
        fields = _fields(line, layout.separator)
        if fields == layout.header or _COMMENT.match(line):
            continue
        try:
            if not layout.header and (number == first or fields == ["0", "1", "2", "3"]):
                _refuse_column_numbers(fields)
            user, movie, rating = _pick(fields, layout)
            users.append(_id(user, "user"))
            movies.append(_id(movie, "movie"))
            ratings.append(_rating(rating))
        except ValueError as error:
            raise RatingsError(
                f"{path}, line {number}: {error}. The line is: {line.strip()[:80]!r}"
            ) from None
    if not ratings:
        raise RatingsError(f"{path} has a header but no ratings.")
    return Ratings(np.array(users), np.array(movies), np.array(ratings))


def _refuse_column_numbers(fields: list[str]) -> None:
    """Column numbers look like a rating. So does "1,2,3", but MovieLens has such rows."""
    numbers = [field for field in fields if _DECIMAL.fullmatch(field)]
    if sorted(numbers) == sorted(map(str, range(len(numbers)))) or numbers == ["1", "2", "3", "4"]:
        raise ValueError(
            "this looks like a header of column numbers, as pandas writes it. Save the file with "
            "one header, at the top, that names the userId, movieId and rating columns"
        )


def _pick(fields: list[str], layout: _Layout) -> list[str]:
    if len(fields) <= max(layout.columns):
        raise ValueError(
            f"expected a user, a movie and a rating, with {layout.separator!r} between"
        )
    # A field too many may be half of "3,5" or "1,234". Between spaces, it is the time of day.
    if len(fields) > layout.width and layout.separator != " ":
        hint = "" if layout.header else " (other columns need a header that names them)"
        raise ValueError(f"expected at most {layout.width} fields, found {len(fields)}{hint}")
    return [fields[column] for column in layout.columns]


def _id(field: str, kind: str) -> int:
    if field.isdecimal() and len(field) <= 18:
        return int(field)
    if _WHOLE.fullmatch(field):
        value = Decimal(field.replace(",", "."))
    elif _GROUPED.fullmatch(field):
        if field.endswith(".000") and (whole := field[:-4]).isdigit():
            raise ValueError(
                f"the {kind} id {field!r} may be {whole} or {whole}000; save ids as plain digits"
            )
        value = Decimal(re.sub(r"\D", "", field))
    else:
        raise ValueError(f"the {kind} id must be a whole number, found {field[:30]!r}")
    if value >= 10**18:
        raise ValueError(f"the {kind} id must have at most 18 digits, found {value.adjusted() + 1}")
    if value.as_tuple().exponent > 0 or value % 1:
        raise ValueError(f"the {kind} id {field!r} is rounded; save ids as plain digits")
    return int(value)


def _rating(field: str) -> float:
    if _DECIMAL.fullmatch(field) and (value := float(field.replace(",", "."))) <= MAX_RATING:
        return value
    raise ValueError(f"the rating must be a number from 0 to {MAX_RATING}, found {field[:30]!r}")


def describe(data: Ratings) -> str:
    return (
        f"{len(data.ratings):,} ratings by {len(np.unique(data.users)):,} users of "
        f"{len(np.unique(data.movies)):,} movies, mean {data.ratings.mean(dtype=float):.3f}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} RATINGS_FILE")
    try:
        print(describe(read_ratings(sys.argv[1])))
    except RatingsError as error:
        sys.exit(str(error))
