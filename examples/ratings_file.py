"""Read a MovieLens u.data, ratings.dat or ratings.csv. As a script, print a file's summary.

It also reads what spreadsheets and pandas make of those files, in UTF-8. A header names the user,
movie and rating columns in any order, and may have a title or a `sep=;` line above it. Without one,
the columns are user, movie, rating and perhaps time. Decimal commas and ids such as `7.0` are fine.
At what is ambiguous, such as an id of `3.000` or a header of column numbers, it stops and names the
line and the fix.
"""

import csv
import itertools
import re
import sys
from array import array
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_RATING = 5
_COLUMN_NAMES = ("user|userid|uid", "movie|movieid|item|itemid|iid", "rating|ratings|score|stars")
_NO_HEADER = [0, 1, 2, 3]
#: A header is looked for in so many lines.
_PREAMBLE = 30
_NAME_THEM = "start the file with a header that names the userId, movieId and rating columns"
_NOT_TEXT = "not UTF-8 text. Save it as UTF-8. Unpack it if it is an archive"
_BAD_CSV = f"Check its quotes. If the line is garbled, the file is {_NOT_TEXT}"
_CUT = "ends in the middle of a UTF-8 character. It was cut short, or is in another encoding"


class RatingsError(ValueError):
    """The file cannot be read. The message names it and, where there is one, the line."""


class Ratings(NamedTuple):
    users: np.ndarray
    movies: np.ndarray
    ratings: np.ndarray


def read_ratings(path: str | Path, by_time: bool = False) -> Ratings:
    """The user id, movie id and rating of each line, in the file's order or in that of time."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            return _read_lines(file, path, by_time)
    except OSError as error:
        raise RatingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        cause = _CUT if error.reason == "unexpected end of data" else f"is {_NOT_TEXT}"
        raise RatingsError(f"{path} {cause}.") from None


def _read_lines(lines: Iterator[str], path: str | Path, by_time: bool) -> Ratings:
    users, movies, ratings, times = array("q"), array("q"), array("f"), array("q")
    first = list(itertools.islice(lines, _PREAMBLE))
    declared = re.match(r'"?sep=(.)', first[0], re.IGNORECASE) if first else None  # As for Excel.
    separator = declared[1] if declared else ""
    start = max(_place_of_header(first, separator), bool(declared))
    padding, width, columns = "", 0, _NO_HEADER
    for number, line in enumerate(itertools.chain(first[start:], lines), 1 + start):
        if not line.strip(' \t\r\n,;:"'):
            continue
        text = _trimmed(line)
        if not width:
            separator = separator or _separator(text)
            padding = text[len(text.rstrip(separator + " ")) :]  # Empty columns at the end.
        text = text.removesuffix(padding)
        try:
            row = _fields(text, separator)
            if not width and (header := _header(row)):
                width, columns = len(row), header
            elif row == ["0", "1", "2", "3"] and columns[:3] == [0, 1, 2]:
                raise ValueError(f"this looks like a header of column numbers; {_NAME_THEM}")
            elif len(row) > (width := width or len(row)):
                raise ValueError(f"expected at most {width} fields, found {len(row)}")
            elif len(row) < max(width, 3):
                raise ValueError(f"expected a user, a movie and a rating in {max(width, 3)} fields")
            else:
                users.append(_id(row[columns[0]], "user"))
                movies.append(_id(row[columns[1]], "movie"))
                ratings.append(_rating(row[columns[2]]))
                times.extend([_time(row, columns[3:])] if by_time else [])
            if text.startswith("#"):
                raise ValueError("this looks like a comment; delete the line or its '#'")
        except (ValueError, csv.Error) as error:
            cause = f"{error}. {_BAD_CSV}" if isinstance(error, csv.Error) else error
            found = f"The line is: {line.strip()[:80]!r}"
            raise RatingsError(f"{path}, line {number}: {cause}. {found}") from None
    if not ratings:
        raise RatingsError(f"{path} has a header but no ratings." if width else f"{path} is empty.")
    order = np.argsort(times, kind="stable") if by_time else slice(None)
    return Ratings(*(np.array(column)[order] for column in (users, movies, ratings)))


def _trimmed(line: str) -> str:
    return line.replace("::", "\t").strip(" \r\n")


def _separator(text: str) -> str:
    return next((separator for separator in "\t;," if separator in text), " ")


def _fields(text: str, separator: str) -> list[str]:
    """A reader for each line, so that a stray quote cannot swallow the rows after it."""
    reader = csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True)
    return [field.strip() for field in next(reader)]


def _place_of_header(lines: list[str], separator: str) -> int:
    """That of the last one above the first row of numbers, as a title may have its words. Or 0."""
    found = 0
    for place, text in enumerate(map(_trimmed, lines)):
        with suppress(csv.Error):
            row = _fields(text, separator or _separator(text))
            found = place if _named_columns(row) else found
            if sum(bool(re.fullmatch(r"[\d.,eE+]+", field)) for field in row) >= 2 + (not found):
                break
    return found


def _named_columns(row: list[str]) -> list[int] | None:
    """The user, movie, rating and any time columns, if the row names each of the three once."""
    # "User ID", "user_id" and "user_id:token" are all "userid". A name in UTF-16 is not.
    names = [re.sub(r"[:(].*|[^a-z\0]", "", field.lower()) for field in row]
    found = [[i for i, n in enumerate(names) if n in known.split("|")] for known in _COLUMN_NAMES]
    if any(len(places) != 1 for places in found):
        return None
    times = [i for i, name in enumerate(names) if name in ("timestamp", "time")]
    return [places[0] for places in found] + times


def _header(row: list[str]) -> list[int] | None:
    """The columns that the first row names. None if it holds data."""
    if columns := _named_columns(row):
        return columns
    numbers = sorted(field for field in row if field[:1].isdigit())
    if len(numbers) < 2:
        raise ValueError(
            "expected a header that names the user, movie and rating columns once each, or those "
            f"three as numbers. A title needs a header. If it is garbled, the file is {_NOT_TEXT}"
        )
    # "1,2,3" may be column numbers too, but MovieLens has such ratings.
    if numbers in ([str(i) for i in range(len(numbers))], ["1", "2", "3", "4"]):
        raise ValueError(f"this looks like a header of column numbers; {_NAME_THEM}")
    # One digit is no time: it is the end of "3,5", or the rating after an index column.
    if len(row) > 4 or (len(row) == 4 and len(row[3]) == 1):
        raise ValueError(f"fields other than user, movie, rating, time need a header; {_NAME_THEM}")
    return None


def _whole(field: str) -> int | None:
    """Also 7.0, 7,0 and 7.00e+00. None for what may have been rounded, or have grouped digits."""
    if field.isdecimal():
        return int(field) if len(field) <= 18 else None
    is_float = re.fullmatch(r"\d+[.,]\d+([eE]\+?\d\d?)?", field)
    if not is_float or re.fullmatch(r"\d{1,3}[.,]000", field):
        return None
    value = Decimal(field.replace(",", "."))
    has_units = int(value.as_tuple().exponent) <= 0
    return int(value) if has_units and value < 2**53 and value == int(value) else None


def _id(field: str, kind: str) -> int:
    if (value := _whole(field)) is not None:
        return value
    raise ValueError(
        f"the {kind} id must be a whole number of at most 18 digits, found {field[:30]!r}; "
        "save ids as plain digits (1.49E+05 is rounded, and 3.000 may be 3 or 3000)"
    )


def _time(row: list[str], places: list[int]) -> int:
    if len(places) != 1 or places[0] >= len(row):
        raise ValueError("expected a time, in a fourth field or in the one column named timestamp")
    if (seconds := _whole(field := row[places[0]])) is None:
        raise ValueError(f"the time must be a whole number of seconds, found {field[:30]!r}")
    return seconds


def _rating(field: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(field.replace(",", "."))) <= MAX_RATING:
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
