"""Which row names the columns, and tables in which none does."""

import pytest

from tff_jax import data

ROWS = range(40)
HEADERLESS = {
    "a label of text": [[i / 8, 9 - i / 4, "RM"[i % 2]] for i in ROWS],
    "only numbers": [[i, i / 8, i % 2] for i in ROWS],
    "only letters": [["ab"[i % 2], "cde"[i % 3], "fg"[i % 5 == 0]] for i in ROWS],
    "sorted words": [["treated" if i < 20 else "control", "yes" if i < 9 else "no"] for i in ROWS],
    "names": [[f"Person {i}", 20 + i % 7, i % 2] for i in ROWS],
    "a gap": [["?" if i == 0 else i / 8, i % 7, "RM"[i % 2]] for i in ROWS],
    "messages": [[("plain", "advert")[i % 2], f"call me {i}"] for i in ROWS],
    "a usual name": [[i / 8, ("user", "guest")[i % 2], "yn"[i % 2]] for i in ROWS],
}
HEADERS = {
    "years": (["country", 2019, 2020], [[f"C{i}", i / 8, i / 4] for i in ROWS]),
    "positions": ([0, 1, 2, "fruit"], [[i, i % 3, i / 8, "ab"[i % 2]] for i in ROWS]),
    "its own value": (["smoker", "age"], [[("smoker", "never")[i % 2], i] for i in ROWS]),
    "a later y": (["cap", "stem"], [["y" if i == 7 else "ab"[i % 2], "cd"[i % 2]] for i in ROWS]),
    "a last y": (["ref", "sum", "paid"], [[f"R{i}", i, "NY"[i == 39]] for i in ROWS]),
}


@pytest.fixture
def write(tmp_path):
    def write(rows, name="a.csv"):
        (tmp_path / name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", HEADERLESS)
def test_a_row_of_data_is_no_header(name, write):
    rows = HEADERLESS[name]
    with pytest.raises(ValueError, match=r"Row 1 looks like data.*--no-header"):
        data.read(write(rows))
    read = data.read(write([["A title"], *rows]), header=False)[0]
    assert read[str(len(rows[0]) - 1)].tolist() == [row[-1] for row in rows]


@pytest.mark.parametrize("name", HEADERS)
def test_an_odd_header_is_one(name, write):
    header, rows = HEADERS[name]
    read = data.read(write([header, *rows]))
    assert (list(read.features), read.sizes.sum()) == ([str(x) for x in header], 40)


def test_a_header_of_numbers_can_be_declared(write):
    assert list(data.read(write([[7, 3], [1, 2]]), header=True).features) == ["7", "3"]


def test_columns_can_be_given_by_position(write):
    rows = [["AB"[i % 2], i, i % 7, i % 3, "RM"[i % 2]] for i in ROWS]
    columns = {
        "client_column": 0,
        "ignore_columns": [1],
        "text_columns": ["-2"],
        "label_column": -1,
    }
    for header, names in ([], ["2", "3"]), ([["s", "n", "u", "v", "w"]], ["u", "v"]):
        task = data.load(write(header + rows), header=bool(header), **columns)
        assert (task.train.ids, task.classes) == (("A", "B"), ["M", "R"])
        assert [entry["column"] for entry in task.inputs] == names
        assert task.inputs[1]["categories"] == ["0", "1", "2"]
    with pytest.raises(ValueError, match="no column '5'"):
        data.load(write(rows), header=False, label_column=5)


def test_files_without_headers_must_be_equally_wide(write, tmp_path):
    write([[1, 2, 3]], "a.csv")
    write([[1, 3]], "b.csv")
    with pytest.raises(ValueError, match=r"b\.csv. It has 2 columns where the other data has 3"):
        data.read(tmp_path, header=False)
