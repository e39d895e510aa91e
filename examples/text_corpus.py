"""Turn text files into a vocabulary, training text and held-out text, for word_vectors.py."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

PASSAGE_WORDS = 50
MIN_COUNT = 3
MIN_WORDS = 1000
MIN_VOCABULARY = 20
MIN_HELD_OUT = 11


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, which is UTF-8 unless `encoding` names another."""
    problem = f"{path} is not {encoding or 'UTF-8'} text"
    advice = (
        "Name its --encoding, such as cp1252, utf-16 or utf-16-le. "
        "If it is not plain text, unpack it or save it as text."
    )
    try:
        text = path.read_bytes().decode(encoding or "utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise SystemExit(f"Unknown --encoding {encoding!r}; try cp1251 or shift_jis.") from None
    except UnicodeError as error:
        if "unexpected end of data" in str(error):
            raise SystemExit(
                f"{problem}: it ends in the middle of a character. If it was cut short, "
                "copy it again or delete that character. Otherwise name its --encoding."
            ) from None
        raise SystemExit(f"{problem} ({error}). {advice}") from None
    if "\0" in text:
        raise SystemExit(f"{problem}: it holds zero bytes. {advice}")
    if not text.strip():
        raise SystemExit(f"{path} is empty.")
    return re.sub(r"\r\n?", "\n", text)


def split_words(text: str) -> list[str]:
    """Runs of letters, in lower case. Marks count as letters, as many scripts need them."""
    text = unicodedata.normalize("NFKC", text).lower()
    gaps = {ord(c): " " for c in set(text) if unicodedata.category(c)[0] not in "LM"}
    return text.translate(gaps).split()


def split_corpus(texts: Sequence[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The vocabulary, commonest first, and the training and held-out text as indices into it."""
    # A paragraph counts once, or its copies would leak from the training to the held-out text.
    paragraphs = dict.fromkeys(
        tuple(split_words(paragraph)) for text in texts for paragraph in re.split(r"\n\s*\n", text)
    )
    words = [word for paragraph in paragraphs for word in paragraph]
    training: list[str] = []
    held_out: list[str] = []
    for number, start in enumerate(range(0, len(words), PASSAGE_WORDS)):
        (held_out if number % 10 == 9 else training).extend(words[start : start + PASSAGE_WORDS])
    vocabulary = [word for word, count in Counter(training).most_common() if count >= MIN_COUNT]
    if len(words) < MIN_WORDS or len(vocabulary) < MIN_VOCABULARY:
        raise SystemExit(
            f"Too little text. Training needs {MIN_WORDS:,} words outside repeated paragraphs, "
            f"and {MIN_VOCABULARY} different words that occur {MIN_COUNT} times or more. "
            f"Found {len(words):,} and {len(vocabulary):,}."
        )
    index = {word: i for i, word in enumerate(vocabulary)}
    seen, unseen = (np.array([index[w] for w in t if w in index]) for t in (training, held_out))
    if len(unseen) < MIN_HELD_OUT:
        raise SystemExit("Too little text: the held-out tenth has hardly a word of the rest.")
    return vocabulary, seen, unseen
