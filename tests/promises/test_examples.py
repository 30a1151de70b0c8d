import re
import sys

import numpy as np
import pytest

import jaxops
from examples import recommender, stream, transe, word2vec

RATINGS = "user,item,rating\n" + "".join(
    f"Zoë{i % 7},0{i % 5},{i % 7 + i % 5}\n" for i in range(99)
)
SAVED = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
}


def run(example, monkeypatch, capsys, *args):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, args)])
    example.main()
    return capsys.readouterr().out


@pytest.mark.slow
def test_word2vec_learns_which_words_go_together(tmp_path, monkeypatch, capsys):
    rng, topics = np.random.default_rng(0), [[a + b for b in "abcdefgh"] for a in "xyz"]
    lines = [" ".join(rng.choice(topics[i % 3], 30)) for i in range(300)]
    (path := tmp_path / "text.txt").write_text("\n".join(lines))
    out = run(word2vec, monkeypatch, capsys, path, "--steps", 100, "--words", "xa")
    untrained, dense, lazy, caught_up = np.float64(re.findall(r"held-out loss ([\d.]+)", out))
    assert max(dense, lazy) < 0.8 * untrained
    assert caught_up == pytest.approx(dense, abs=1e-3)
    assert re.search(r"xa: (x\w, ){5}x\w", out)


@pytest.mark.slow
def test_the_stream_resumes_exactly_and_its_server_stays_current(monkeypatch, capsys):
    monkeypatch.setattr(stream, "CAPACITY", 10_000)  # So that rows change hands within 200 steps.
    out = run(stream, monkeypatch, capsys, "--steps", 200)
    hashed, own, served = np.float64(re.findall(r"held-out loss ([\d.]+)", out))

    vocabulary = jaxops.Vocabulary(stream.CAPACITY)
    params, state = stream.init(vocabulary.height)
    for step in range(1, 201):
        sequences, labels = stream.clicks(step)
        rows, claims = vocabulary.claim_sequences(sequences, capacity=stream.SLOTS)
        params, state, _ = stream.reset_and_train(params, state, rows, claims, labels)
    unbroken = stream.held_out_loss(params, stream.looking_up(vocabulary), 200)
    assert own == pytest.approx(unbroken, abs=5e-5) and served == pytest.approx(own, abs=1e-3)
    assert len(vocabulary) == stream.CAPACITY and own < min(hashed, np.log(2))


def test_the_recommender_reaches_one_loss_both_ways(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "ratings.csv").write_text(
        "Our ratings\n" + RATINGS.replace(",", ";") + "Zoë0;01;0,5\n", "utf-8"
    )
    flags = ["--steps", 40, "--skiprows", 1, "--decimal", ","]
    out = run(recommender, monkeypatch, capsys, path, *flags)
    dense, sparse = np.float64(re.findall(r"loss ([\d.]+) -> ([\d.]+)", out))
    assert sparse[1] < 0.2 * sparse[0]
    np.testing.assert_allclose(sparse, dense, atol=0.02)


def test_the_recommender_takes_the_names_of_a_file_with_no_header(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recommender, "train", lambda *_, **__: (0, 0, 0))
    (path := tmp_path / "u.data").write_text("".join(f"{i}\t7\t3\t88125\n" for i in range(12)))
    out = run(recommender, monkeypatch, capsys, "--names", "user, item,rating,time", path)
    assert "12 ratings with mean 3.000\n12 users, 1 items" in out


@pytest.mark.parametrize("how", SAVED)
def test_files_are_read_as_people_save_them(how, tmp_path):
    (path := tmp_path / "file").write_bytes(SAVED[how](RATINGS))
    user, item, rating = recommender.read(path, ["user", "item", "rating"])
    assert (len(user), user.iloc[8], item.iloc[8], rating[8]) == (99, "Zoë1", "03", 4)
    assert word2vec.read_words([path])[:5] == ["user", "item", "rating", "zoë", "zoë"]


def test_text_in_another_encoding_names_the_cause(tmp_path):
    (path := tmp_path / "text.txt").write_bytes("café".encode("utf-16"))
    with pytest.raises(SystemExit, match=r"text\.txt as UTF-8"):
        word2vec.read_words([path])


def write_graph(folder, saved=SAVED["plain"]):
    """A grid of 8 by 8 cells, whose relations lead right and down."""
    cells = [(x, y) for x in range(8) for y in range(8)]
    lines = [f"é{x}{y}\tright\té{x + 1}{y}\n" for x, y in cells if x < 7]
    lines += [f"é{x}{y}\tdown\té{x}{y + 1}\n" for x, y in cells if y < 7]
    lines = np.random.default_rng(0).permutation(lines)
    for name, part in zip(transe.SPLITS, np.split(lines, [96, 104])):
        (folder / f"{name}.txt").write_bytes(saved("".join(part)))


@pytest.mark.slow
def test_transe_predicts_the_missing_edges_of_a_grid(tmp_path, monkeypatch):
    monkeypatch.setattr(transe, "WIDTH", 8)
    write_graph(tmp_path)
    mrr, hits = transe.main([str(tmp_path), "--epochs", "500"])
    assert mrr > 0.2 and hits > 0.4  # Chance gives 0.07 and 0.16.


def test_transe_ranks_among_the_tails_that_are_not_known_to_be_true():
    params = {
        "entities": np.float32([[0], [1], [2], [3], [-3]]),
        "relations": np.zeros((1, 1), "f"),
    }
    splits = {"train": np.array([[0, 0, 1]]), "test": np.array([[0, 0, 3]])}
    # Entities 0 and 2 are nearer, and entity 4 ties.
    assert transe.evaluate(params, splits, "test") == (1 / 3.5, 1)


@pytest.mark.parametrize("how", SAVED)
def test_a_graph_is_read_as_people_save_it(how, tmp_path):
    write_graph(tmp_path, SAVED[how])
    entities, relations, splits = transe.load(tmp_path)
    assert (entities, relations, [len(x) for x in splits.values()]) == (64, 4, [192, 16, 16])


def test_quotes_around_a_name_in_a_graph_are_not_part_of_it(tmp_path):
    (path := tmp_path / "train.txt").write_text('"a"\t"12"" single"\t"Al"_"Y"\n')
    assert transe.read_triples(path).tolist() == [["a", '12" single', '"Al"_"Y"']]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"cannot read .*valid\.txt"),
        (b"", r"valid\.txt has no triples"),
        (b"a\tb\tc\na b c\n", r"valid\.txt, line 2: .*tabs"),
        ("a\tb\tc".encode("utf-16"), r"cannot read .*valid\.txt.*utf-8"),
    ],
)
def test_a_missing_or_malformed_file_of_a_graph_is_named(content, message, tmp_path, capsys):
    write_graph(tmp_path)
    path = tmp_path / "valid.txt"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SystemExit):
        transe.main([str(tmp_path)])
    assert re.search(message, capsys.readouterr().err)
