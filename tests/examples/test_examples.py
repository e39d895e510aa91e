"""The examples, run small on generated data, and the reader of ratings files."""

import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import recommender
import tf_sparse_opt as tso
import word_vectors
from ratings_file import RatingsError, read_ratings
from support import ROOT

TOPICS = [
    [consonant + vowel + end for consonant in consonants for vowel in "aeiou"]
    for consonants, end in [("bcd", "k"), ("fgh", "l"), ("mnp", "r"), ("stv", "x")]
]


@pytest.fixture
def corpus(tmp_path):
    """Paragraphs that each draw their words from one topic."""
    rng = np.random.default_rng(0)
    paragraphs = [" ".join(rng.choice(TOPICS[i % 4], 100)) for i in range(100)]
    path = tmp_path / "corpus.txt"
    path.write_text("\n\n".join(paragraphs), encoding="utf-16")
    return path


def train_word_vectors(corpus, options):
    small = "--rows 5000 --width 8 --batch-size 128 --learning-rate 0.05 --encoding utf-16"
    out = corpus.parent / "model"
    word_vectors.main([str(corpus), "--out", str(out), *small.split(), *options.split()])
    return out


@pytest.mark.slow
def test_word_vectors_learn_topics_and_export(corpus, capsys):
    out = train_word_vectors(corpus, "--steps 150 --words BAK")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", printed))
    assert before == pytest.approx(6 * np.log(2), abs=0.01)
    assert after < 2.3  # No constant score gets below 2.70.
    assert set(re.search(r"  bak: (.*)", printed)[1].split(", ")) <= set(TOPICS[0])
    fused = tso.fused_available() and not tf.config.list_physical_devices("GPU")
    assert f"Update path: {'fused' if fused else 'portable'}" in printed
    loaded = tf.saved_model.load(str(out))
    vectors = loaded.serve(tf.constant(["bak", "naïve", ""])).numpy()
    assert vectors.shape == (3, 8)
    assert np.isfinite(vectors).all()


def test_word_vectors_report_the_portable_path(corpus, capsys, monkeypatch):
    monkeypatch.setattr(word_vectors, "export_and_check", lambda *args: None)
    train_word_vectors(corpus, "--steps 2 --portable")
    assert "Update path: portable" in capsys.readouterr().out


OTHER_ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_is_utf8(tmp_path, encoding):
    path = tmp_path / "text.txt"
    path.write_text("Un café à côté", encoding=encoding)
    assert word_vectors.read_text(path) == "Un café à côté"


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
@pytest.mark.parametrize("text", ["Un café à côté", "Un café"])
def test_other_text_encodings_must_be_named(tmp_path, text, encoding):
    path = tmp_path / "text.txt"
    path.write_text(text, encoding=encoding)
    with pytest.raises(SystemExit, match=r"not UTF-8 text.*--encoding"):
        word_vectors.read_text(path)
    assert word_vectors.read_text(path, encoding) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("last", "lost"), [("é", 1), ("語", 1), ("語", 2), ("🎬", 1), ("🎬", 3)])
def test_files_cut_in_a_character_get_a_message(tmp_path, encoding, last, lost):
    path = tmp_path / "cut"
    path.write_bytes(f"user,movie,rating,title\n7,20,4,Café {last}".encode(encoding)[:-lost])
    with pytest.raises(SystemExit, match=r"ends in the middle of a character.*cut short"):
        word_vectors.read_text(path)
    with pytest.raises(RatingsError, match=r"ends in the middle of a UTF-8 character.*cut short"):
        read_ratings(path)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_paragraphs_survive_any_line_ending(tmp_path, newline):
    path = tmp_path / "text.txt"
    path.write_text("one\ntwo\n\nthree", newline=newline)
    assert word_vectors.read_text(path) == "one\ntwo\n\nthree"


def test_text_encoding_can_be_named(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("привет", encoding="cp1251")
    assert word_vectors.read_text(path, "cp1251") == "привет"


def test_words_keep_their_marks():
    assert word_vectors.split_words("Cafe\u0301, x_1 हिन्दी!") == ["café", "x", "हिन्दी"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "Cannot read .*text.txt"),
        (b"\xef\xbb\xbf\r\n", [], "text.txt is empty"),
        (b"a few words", [], "Too little text.*Found 3 and 0"),
        (b"PK\x03\x04\0\0\0\0\xff", [], "not plain text"),
        (b"caf\xe9", ["--encoding", "utf-8"], "not utf-8 text"),
        (b"words", ["--encoding", "elvish"], "Unknown --encoding"),
    ],
)
def test_unusable_text_gets_a_message(tmp_path, content, options, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        word_vectors.main([str(path), *options])


@pytest.fixture
def ratings(tmp_path):
    """Ratings that are a user's bias plus a movie's, with gaps between the ids."""
    rng = np.random.default_rng(0)
    users, movies = rng.integers(60, size=(2, 2000))
    stars = np.clip(3 + rng.normal(0, 0.7, 60)[users] + rng.normal(0, 0.7, 60)[movies], 1, 5)
    path = tmp_path / "u.data"
    np.savetxt(path, np.column_stack([users + 1, 1000 * movies, stars.round()]), "%d", "\t")
    return path


@pytest.mark.slow
def test_recommender_compares_three_optimizers(ratings, tmp_path, capsys, monkeypatch):
    # Keras squares repeated ids' gradients before summing them. On dense gradients it is exact.
    class DenseAdamW(keras.optimizers.AdamW):
        def apply(self, grads, trainable_variables=None):
            return super().apply([tf.convert_to_tensor(g) for g in grads], trainable_variables)

    monkeypatch.setattr(keras.optimizers, "AdamW", DenseAdamW)
    monkeypatch.setattr(recommender, "CHECKPOINTS", 2)
    plot = tmp_path / "new" / "plot.png"
    small = "--steps 80 --batch-size 32 --width 2 --learning-rate 0.05 --table-rows 70"
    recommender.main([str(ratings), "--plot", str(plot), *small.split()])
    printed = capsys.readouterr().out
    table = np.array([row.split() for row in re.findall(r"  step (.*)", printed)], float)
    steps, dense, skip, defer = table.T
    assert steps.tolist() == [0, 40, 80]
    assert dense[0] == skip[0] == defer[0]
    assert (table[-1, 1:] < 0.7 * dense[0]).all()
    np.testing.assert_allclose(defer, dense, atol=3e-4)
    assert abs(skip[-1] - dense[-1]) > 3e-3
    assert re.search(r"Median step time, ms( +[\d.]+){3}\n", printed)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [256, 4096])
def test_recommended_optimizers_learn_as_well_as_stock_adam(tmp_path, capsys, batch_size):
    rng = np.random.default_rng(0)
    users, movies = rng.integers(400, size=(2, 18_000))
    biases = rng.normal(0, 0.5, (2, 400))
    stars = 3 + biases[0, users] + biases[1, movies] + rng.normal(0, 0.8, len(users))
    np.savetxt(path := tmp_path / "u.data", np.c_[users, movies, stars.clip(1, 5).round()], "%d")
    recommender.main([str(path), "--optimizers", "--width=2", f"--batch-size={batch_size}"])
    rmse = dict(re.findall(r"^(\w[\w ]*?) +(\d\.\d+) +\d+$", capsys.readouterr().out, re.M))
    assert list(rmse) == list(recommender.OPTIMIZERS)
    stock = float(rmse["Keras Adam"])
    assert stock < 0.85 * stars.clip(1, 5).round().std()
    assert {name: value for name, value in rmse.items() if float(value) > 1.01 * stock} == {}


def test_recommender_has_each_optimizer_that_the_manual_recommends():
    table = (ROOT / "docs/speeding-up.md").read_text().partition("| You want |")[2]
    configs = [make().get_config() for make in recommender.OPTIMIZERS.values()]
    calls = re.findall(r"^\|.*?\| `(.*?)`", table, re.M)
    assert len(calls) == len(configs) - 1
    for call in calls:
        assert unnamed(eval(call, vars(tso).copy()).get_config()) in map(unnamed, configs), call


def unnamed(config):
    if not isinstance(config, dict):
        return config
    return {
        key: unnamed(each)
        for key, each in config.items()
        if key not in ("name", "shared_object_id")
    }


def test_recommender_says_when_it_cannot_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    recommender.plot({}, tmp_path / "plot.png")
    assert "pip install matplotlib" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"), [("1,2,3\n", "needs 100 ratings.*has 1"), ("1,2,3\n1,2,x\n", "line 2")]
)
def test_recommender_stops_with_a_message(tmp_path, text, message):
    path = tmp_path / "ratings.csv"
    path.write_text(text)
    with pytest.raises(SystemExit, match=message):
        recommender.main([str(path)])


@pytest.mark.parametrize("example", [recommender, word_vectors])
def test_sizes_are_checked(example, capsys):
    with pytest.raises(SystemExit):
        example.main(["file", "--batch-size", "0"])
    assert "--batch-size must be at least 1" in capsys.readouterr().err


CSV = "userId,movieId,rating,timestamp\n7,1234,3.5,900\n8,20,4.0,901\n"
FORMATS = {
    "u.data": "7\t1234\t3.5\t900\n8\t20\t4\t901\n",
    "ratings.dat": "7::1234::3.5::900\n8::20::4::901",
    "ratings.csv": CSV,
    "no header or time": "7,1234,3.5\n8,20,4\n",
    "spaces": " 7  1234  3.5  900\n 8    20    4  901\n",
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "other columns": ',rating,title,item_id,user_id\n0,3.5,"A, B",1234,7\n1,4,C,20,8\n',
    "typed header": "user_id:token\titem_id:token\trating:float\n7\t1234\t3.5\n8\t20\t4\n",
    "semicolons": CSV.replace(",", ";"),
    "spaces after commas": CSV.replace(",", ", "),
    "quotes": '"User ID","Movie ID","Rating"\n"7","1234","3.5"\n"8","20","4"\n',
    "trailing separator": "7,1234,3.5,900,\n8,20,4,901,\n",
    "decimal commas": "userId;movieId;rating\n7;1234;3,5\n8;20;4,0\n",
    "decimal commas, no header": "7;1234;3,5;900\n8;20;4;901\n",
    "quoted decimal commas": 'user,movie,rating\n7,1234,"3,5"\n8,20,"4,0"\n',
    "sep line": "sep=;\nuserId;movieId;rating\n7,0;1234,0;3,5\n8,0;20,0;4,0\n",
    "sep line, no header": "sep=|\r\n7|1234|3.5\r\n8|20|4\r\n",
    "ids as floats": "7.0,1234.00,3.5\n8.0,20.0,4.0\n",
    "numpy.savetxt": "7.000000e+00 1.234000e+03 3.5e+00\n8.000000e+00 2.000000e+01 4e0\n",
    "titles and gaps": "Ratings, 2019,,\n# 2 of 9\n,,,\n" + CSV + ",,,\n\n",
    "accented title": "Évaluations\n" + CSV,
    "title with the words of a header": "Movie rating by user\n" + CSV.replace(",", ";"),
    "title with a quote": '"Best" films\n' + CSV,
    "gaps": "\n,,,\n" + CSV.replace("\n", "\n\n") + ",,,\n",
}
EXPECTED = [[7, 8], [1234, 20], [3.5, 4]]


@pytest.mark.parametrize("text", FORMATS.values(), ids=FORMATS)
def test_ratings_formats(tmp_path, text):
    path = tmp_path / "ratings"
    path.write_bytes(text.encode())
    assert [column.tolist() for column in read_ratings(path)] == EXPECTED


REFUSED = {
    "grouped ids": (
        "sep=;\nuserId;movieId;rating\n7;1.234;3,5\n8;20;4,0\n",
        "3: the movie id .* '1.234'",
    ),
    "a thousand, or one": ("user;movie;rating\n7;1,000;3,5\n", "2: the movie id .* '1,000'"),
    "too long for a float": ("9007199254740992.0,20,4\n", "1: the user id"),
    "rows above the header": ("7,20,4,900\n" + CSV, "2: the user id"),
    "title over unknown names": ("Ratings\nfilm,viewer,rating\n20,7,4\n", "1: expected a header"),
    "quoted, grouped ids": (
        '"User ID","Movie ID","Rating"\n"7","1,234","3.5"\n"8","20","4"\n',
        "2: the movie id .* '1,234'",
    ),
    "spaces within ids": ("3 156\t2 105\t4\t880 158 431\n", "1: the user id .* '3 156'"),
    "title over column numbers": ("Ratings\n\n0,1,2,3\n7,20,4,900", "1: .* A title needs a header"),
    "two files joined": (
        "user,movie,rating\n7,1234,3.5\n\ufeffuser,movie,rating\n8,20,4\n",
        "3: the user id",
    ),
    "decimal comma as a field": ("7,20,3,5\n8,20,4,0\n", "1: .* need a header"),
    "decimal comma further down": ("8,20,4\n7,20,3,5\n", "2: expected at most 3 fields"),
    "decimal comma in the padding": ("user,movie,rating,\n7,20,3,5\n", "2: .* at most 3 fields"),
    "unknown names": ("film,viewer,rating\n20,7,4\n", "1: expected a header"),
    "two rating columns": ("user,movie,score,rating\n7,20,1,4\n", "1: .* once each"),
    "row commented out": (",user,movie,rating\n#0,7,20,4\n", "2: .* a comment"),
    "row cut short": (CSV + "9,30,3", "4: .* in 4 fields"),
    "stray quotes": ('7,20,4,"900\n8,20,4,901"\n', "1: unexpected end of data"),
    "column numbers under names": (CSV + "0,1,2,3\n", "4: .* header of column numbers"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_other_ratings_formats_get_a_message(tmp_path, text, message, encoding):
    path = tmp_path / "ratings.csv"
    path.write_text(text, encoding=encoding)
    with pytest.raises(RatingsError, match=f"ratings.csv, line {message}"):
        read_ratings(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_ratings_encodings(tmp_path, encoding):
    path = tmp_path / "ratings.csv"
    path.write_text(CSV.replace("timestamp", "année"), encoding=encoding)
    assert [column.tolist() for column in read_ratings(path)] == EXPECTED


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
def test_ratings_in_other_encodings_get_a_message(tmp_path, encoding):
    path = tmp_path / "ratings.csv"
    path.write_text("Évaluations\n" + CSV, encoding=encoding)
    with pytest.raises(RatingsError, match=r"not UTF-8 text\. Save it as UTF-8"):
        read_ratings(path)


@pytest.mark.parametrize("separator", [",", "\t", ";", " ", "::"])
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("0,1,2,3\n7,20,4,900", 1),
        ("0,1,2\n7,20,4", 1),
        ("0,1,2,3,4\n7,20,4,900,1", 1),
        (",0,1,2,3\n0,7,20,4,900", 1),
        (",0,1,2\n0,7,2,4", 1),
        ("index,0,1,2\n0,7,2,4", 1),
        (",level_0,0,1,2\n0,0,7,2,4", 1),
        ('"0","1","2"\n7,20,4', 1),
        ("1,0,2\n7,20,4", 1),
        ("0,1,2,title\n7,20,4,Film", 1),
        ("1,2,3,4\n7,20,4,900", 1),
        ("\n\n0,1,2,3\n7,20,4,900", 3),
        ("7,20,4,900\n0,1,2,3\n8,20,4,901", 2),
    ],
)
def test_column_numbers_are_not_a_rating(tmp_path, text, line, separator):
    path = tmp_path / "ratings.csv"
    path.write_text(text.replace(",", separator))
    with pytest.raises(RatingsError, match=f"line {line}: .* header of column numbers"):
        read_ratings(path)


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("1,2,3", [1, 2, 3]),
        ("0,1,2.0", [0, 1, 2]),
        ("0,1,2,900", [0, 1, 2]),
        ("0,0,4\n0,1,2", [0, 1, 2]),
        ("userId,movieId,rating\n0,1,2", [0, 1, 2]),
        (",userId,movieId,rating\n0,1,2,3", [1, 2, 3]),
    ],
)
def test_small_numbers_can_be_a_rating(tmp_path, text, last):
    path = tmp_path / "ratings.csv"
    path.write_text(text)
    assert [column[-1] for column in read_ratings(path)] == last


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read .*ratings.csv"),
        ("\n", "is empty"),
        ("PK\x03\x04", "Unpack it"),
        (CSV.encode("utf-16-le").decode(), "not UTF-8 text"),
        ("userId,movieId,rating\n", "no ratings"),
        ("movieId,title,genres\n1,A film,Drama\n", "line 1: expected a header"),
        ("userId,movieId,tag,timestamp\n1,2,funny,900\n", "line 1: expected a header"),
        ("userId,movieId,rating,timestamp\n1,2,funny,900\n", "line 2: the rating .* 'funny'"),
        (CSV + "\n9,30", "line 5: expected a user, a movie and a rating"),
        (CSV + "9,30,NaN,902", "line 4: the rating .* 'NaN'"),
        (CSV + "9,30,,902", "line 4: the rating .* ''"),
        (CSV + "9,30,35,902", "line 4: the rating must be a number from 0 to 5"),
        (CSV + "9,30,3,5,902", "line 4: expected at most 4 fields"),
        (CSV + "9.5,30,3,902", "line 4: the user id must be a whole number"),
        (CSV + "9,1.49E+05,3,902", "line 4: the movie id .* is rounded"),
        (CSV + "9,3.000,3,902", "line 4: the movie id .* may be 3 or 3000"),
        (CSV + f"{10**30},30,3,902", "line 4: the user id .* 18 digits"),
        ("#DIV/0!\t20\t4\t900\n8\t20\t4\t901\n", "line 1: the user id .* '#DIV/0!'"),
        ("0,7,20,4,900\n", "line 1: .* need a header"),
    ],
)
def test_unreadable_ratings_get_a_message(tmp_path, text, message):
    path = tmp_path / "ratings.csv"
    if text is not None:
        path.write_text(text)
    with pytest.raises(RatingsError, match=message):
        read_ratings(path)
