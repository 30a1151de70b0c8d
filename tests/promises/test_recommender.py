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


def read(path, data, columns=COLUMNS, **options):
    path.write_bytes(data)
    return list(zip(*recommender.read(path, columns, **options)))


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


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("title", ["Ratings\n", 'Ratings, "all"; 2024\n\n', "Ratings{0}{0}\n"])
def test_a_title_needs_skiprows_and_the_error_says_so(title, separator, tmp_path):
    data = (title.format(separator) + written(delimiter=separator)).encode("utf-8-sig")
    assert read(tmp_path / "ratings.csv", data, skiprows=1) == ROWS
    with pytest.raises(SystemExit, match="--skiprows"):
        read(tmp_path / "ratings.csv", data)


@pytest.mark.parametrize("separator", ",;\t")
def test_decimal_commas_need_the_flag_and_leave_the_ids_alone(separator, tmp_path):
    path, rows = tmp_path / "ratings.csv", [("1,5", "1.5", i / 2) for i in range(12)]
    typed = [(*row[:2], str(row[2]).replace(".", ",")) for row in rows]
    data = written(rows=typed, delimiter=separator).encode()
    assert read(path, data, decimal=",") == rows
    with pytest.raises(SystemExit, match=r"row 1 has '0,0' .*--decimal"):
        read(path, data)
    with pytest.raises(SystemExit, match=r"row 13 has '1\.234' .*like 3,5"):
        read(
            path, written(rows=[*typed, (1, 2, "1.234")], delimiter=separator).encode(), decimal=","
        )


@pytest.mark.parametrize("separator", ",;\t")
def test_a_file_with_no_header_needs_names_and_the_error_says_so(separator, tmp_path):
    path, (first, *rest) = tmp_path / "u.data", [(*row, 881250949) for row in ROWS]
    data = written(first, rest, delimiter=separator).encode("utf-8-sig")
    assert read(path, data, names=[*COLUMNS, "time"]) == ROWS
    with pytest.raises(SystemExit, match="--names user,item,rating,time"):
        read(path, data)
    trailing = data.replace(b"\r\n", separator.encode() + b"\n")
    assert read(path, trailing, names=[*COLUMNS, "time"]) == ROWS


@pytest.mark.parametrize("names", [COLUMNS, [*COLUMNS, "time", "place"]])
def test_names_must_name_every_column(names, tmp_path):
    data = "".join(f"{i}\t7\t3\t881250949\n" for i in range(12)).encode()
    with pytest.raises(SystemExit, match="has 4 columns, and --names has"):
        read(tmp_path / "u.data", data, names=names)


def test_a_header_is_not_read_as_a_rating_under_names(tmp_path):
    with pytest.raises(SystemExit, match="row 1 has 'rating' for 'rating'"):
        read(tmp_path / "ratings.csv", RATINGS.encode(), names=COLUMNS)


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
        (b"user,item,rating,rating\n", "two columns named 'rating'"),
        ((RATINGS + "a,b,five\n").encode(), "row 13 has 'five' for 'rating'"),
        ((RATINGS.replace(",", ";") + "a;b;3,5\n").encode(), "'3,5' .* not a number like 3.5"),
        ((RATINGS + "a,,1\n").encode(), "row 13 has '' for 'item'"),
        ((RATINGS + "a;b;1\n").encode(), "row 13 has '' for 'item'"),
        ((RATINGS + 'a,"b,1\na,b,2\n').encode(), "Cannot read .*unexpected end"),
        (b"user,item,rating\n" + b"a,b,3,5\n" * 20, "Expected 3 fields in line 2, saw 4"),
        (b"user,item,rating\n" + b"".join(b"%d,7,3,5\n" % i for i in range(20)), "saw 4"),
    ],
)
def test_a_bad_ratings_file_names_the_cause(data, message, tmp_path):
    path = tmp_path / "ratings.csv"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        recommender.read(path, COLUMNS)
