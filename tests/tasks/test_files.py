"""Users' CSV, text and .npz files."""

import numpy as np
import pytest
import torch

from tests.helpers import assert_same
from torchlopt import tasks

SIZES, TOWNS = [1.5, 2.25, -3.0, 40.0, 5.5, 6.0, 7.0, 8.75, 9.0, 0.5], ["Arlöv", "Bonn"] * 5
PRICES = [2 * size + 0.125 for size in SIZES]
PLAIN = "size,town,price\n" + "".join(f"{a},{b},{c}\n" for a, b, c in zip(SIZES, TOWNS, PRICES, strict=True))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="houses.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_a_table_is_split_and_standardised_on_its_training_rows(saved):
    data = tasks.load_csv(saved(PLAIN), "price")
    table = np.array([SIZES, [1, 0] * 5, [0, 1] * 5, PRICES]).T[np.random.RandomState(0).permutation(10)]
    expected = torch.tensor((table - table[:8].mean(0)) / table[:8].std(0, ddof=1)).float()
    torch.testing.assert_close([torch.cat(data.train, 1), torch.cat(data.valid, 1)], [expected[:8], expected[8:]])
    assert data.classes is None


def test_a_target_of_words_holds_classes(saved):
    data = tasks.load_csv(saved(PLAIN), "town", ignore=["price"])
    assert (data.classes, data.train[0].shape) == (2, (8, 1))
    assert torch.cat([data.train[1], data.valid[1]]).tolist() == (np.random.RandomState(0).permutation(10) % 2).tolist()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (PLAIN.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (PLAIN.replace(",", "\t").encode("utf-16"), {}),
        (PLAIN.replace("Bonn", "\uff22onn", 1).replace("40", "\uff14\uff10"), {}),
        (PLAIN.encode("cp1252"), {"encoding": "cp1252"}),
        (PLAIN.replace(",", ";").replace(".", ","), {"decimal_comma": True}),
        ("Houses sold\n\n" + PLAIN.replace("\n", ",\n\n").replace(",", " , ").upper(), {}),
        (PLAIN.replace("Bonn", '"Bonn, DE"').replace("ö", "o\u0308", 1).replace("-", "\u2212"), {}),
    ],
)
def test_other_spellings_give_the_same_table(saved, content, options):
    expected = tasks.load_csv(saved(PLAIN), "price")
    assert_same(tasks.load_csv(saved(content), "price", **options), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (PLAIN.replace("price", "cost"), "names the column 'price'"),
        (PLAIN.replace("40.0", ""), "Line 5 has '' in column 'size', a missing value"),
        (PLAIN.replace("40.0", '"1,040"'), "Line 5 has '1,040' in column 'size'.*decimal_comma"),
        (PLAIN.replace("40.0", "4,0"), "Line 5 has 4 cells"),
        (PLAIN.replace("town", "size"), "repeats the name"),
        (PLAIN + "Total,,99\n", "Line 12 is a row of totals"),
        (PLAIN.encode("cp1252"), "Line 2 is not utf-8"),
        ("size,price\n1,0\n2,1\n3,0\n4,1\n5,0\n", "classes or amounts"),
        ("size,price\n1,0.5\n2,1\n", "2 rows"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_file_and_the_cause(saved, content, message):
    with pytest.raises(ValueError, match=f"houses.csv.*{message}"):
        tasks.load_csv(saved(content), "price")


@pytest.mark.parametrize("content", ["bé\nab\nbbba", "be\u0301\r\nab\r\nbbba".encode("utf-16")])
def test_text_becomes_numbered_characters(saved, content):
    data = tasks.load_text(saved(content, "notes.txt"))
    assert (data.vocabulary, data.train.tolist(), data.valid.tolist()) == (4, [2, 3, 0, 1, 2, 0, 2, 2, 2], [1])


def test_arrays_keep_their_rows_together(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.arange(40.0).reshape(10, 2, 2), y=np.arange(10))
    data = tasks.load_npz(tmp_path / "a.npz", x="images")
    assert data.classes == 10
    assert_same(data.train[0][:, 0, 0], 4.0 * data.train[1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones(9)}, "no array 'y'"),
        ({"x": np.ones(9), "y": np.ones(8)}, "a row per example"),
        ({"x": np.full(9, 1e99), "y": np.ones(9)}, "not finite"),
        ({"x": np.ones(9), "y": np.arange(9) - 1}, "numbered from 0"),
        ({"x": np.array([{}] * 9), "y": np.ones(9)}, "allow_pickle"),
    ],
)
def test_bad_arrays_are_refused_and_never_unpickled(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=f"a.npz.*{message}"):
        tasks.load_npz(tmp_path / "a.npz")
