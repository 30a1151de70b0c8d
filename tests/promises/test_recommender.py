"""How examples/recommender.py reads a ratings file."""

import csv
import gzip
import io

import pytest

from examples import recommender

COLUMNS = ["user", "item", "rating"]
# Each separator is also within the ids, and "NA" and "007" must stay as they are.
ROWS = [(f"Zoë, {i}; a\tb", ["NA", "007", 'a 12" single'][i % 3], i / 2) for i in range(12)]
RATINGS = "user,item,rating\n" + "a,b,3\n" * 12


def written(header=COLUMNS, rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def read(path, data, columns=COLUMNS):
    path.write_bytes(data)
    return list(zip(*recommender.read(path, columns)))


SAVED = {
    "plain": lambda sep: written(delimiter=sep),
    "LF": lambda sep: written(delimiter=sep, lineterminator="\n"),
    "capitals": lambda sep: written(["USER", "Item", "RaTing"], delimiter=sep),
    "padded header": lambda sep: written(["user ", " item", " rating "], delimiter=sep),
    "quoted, with a mark": lambda sep: "\ufeff" + written(delimiter=sep, quoting=csv.QUOTE_ALL),
    "blank lines first": lambda sep: "\ufeff\r\n \r\n" + written(delimiter=sep),
    "more columns": lambda sep: written(
        ["", *COLUMNS, "time of day"], [(7, *row, "9:30") for row in ROWS], delimiter=sep
    ),
}


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("how", SAVED)
def test_every_separator_gives_the_same_ratings(how, separator, tmp_path):
    assert read(tmp_path / "ratings.csv", SAVED[how](separator).encode()) == ROWS


def test_a_compressed_file_is_read(tmp_path):
    assert read(tmp_path / "ratings.csv.gz", gzip.compress(written().encode())) == ROWS


def test_a_chosen_column_matches_in_any_case_and_an_exact_name_wins(tmp_path):
    text = written(["User ID", "Film", "STARS", "stars"], [(*x[:2], 0, x[2]) for x in ROWS])
    assert read(tmp_path / "ratings.csv", text.encode(), ["user id", "FILM", "stars"]) == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "Cannot read .*ratings.csv"),
        (b"", "Cannot read .*ratings.csv"),
        (written().encode("cp1252"), "as a UTF-8 CSV"),
        (RATINGS.replace("item", "film").encode(), "no column 'item'.*--item"),
        (b"User,USER,item,rating\n", r"no column 'user'; it has \['User', 'USER'"),
        ((RATINGS + "a,b,five\n").encode(), "row 13 has 'five' for 'rating'"),
        ((RATINGS.replace(",", ";") + "a;b;3,5\n").encode(), "'3,5' .* not a number like 3.5"),
        ((RATINGS + "a,,1\n").encode(), "row 13 has '' for 'item'"),
        ((RATINGS + "a;b;1\n").encode(), "row 13 has '' for 'item'"),
        ((RATINGS + 'a,"b,1\na,b,2\n').encode(), "Cannot read .*unexpected end"),
        (b"user,item,rating\n" + b"a,b,3,5\n" * 20, "more fields"),
    ],
)
def test_a_bad_ratings_file_names_the_cause(data, message, tmp_path):
    path = tmp_path / "ratings.csv"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        recommender.read(path, COLUMNS)
