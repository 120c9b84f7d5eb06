"""A CSV as people really save it reads the same as a clean one."""

import numpy as np
import pytest

from tff_jax import data

CLEAN = (
    "client,age,income,label\n007,31,1250.5,yes\nJosé,45,0.25,no\n007,-2,1.125,no\n7,60,3000,yes\n"
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = {
    "007": {"age": [31, -2], "income": [1250.5, 1.125], "label": ["yes", "no"]},
    "José": {"age": [45], "income": [0.25], "label": ["no"]},
    "7": {"age": [60], "income": [3000], "label": ["yes"]},
}


def each_line(function, text=CLEAN):
    return "".join(function(number, line) + "\n" for number, line in enumerate(text.splitlines()))


VARIANTS = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in "utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252".split()
    },
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": SEMICOLONS,
    "semicolons and points": CLEAN.replace(",", ";"),
    "declared": "sep=;\n" + SEMICOLONS,
    "thousands": CLEAN.replace("1250.5", '"1,250.50"').replace("3000", '"3,000"'),
    "german thousands": SEMICOLONS.replace("1250,5", "1.250,5").replace("3000", "3.000"),
    "french thousands": SEMICOLONS.replace("1250,5", "1\u202f250,5").replace("3000", "3 000 €"),
    "quoted decimal commas": each_line(
        lambda _, line: '"' + line.replace(";", '","') + '"', SEMICOLONS
    ),
    "dressed": CLEAN.replace("-2", "\u22122").replace("0.25", "25%").replace("3000", "$3e3"),
    "full width": CLEAN.replace("0.25", "\uff10\uff0e\uff12\uff15"),
    "header": CLEAN.replace("client,age,income,label", " Client ,AGE, Income\u00a0,Label "),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Survey, wave 2\nExported 2026-01-05\n\n" + CLEAN,
    "padded title": "Survey;;;\n;;;\n" + SEMICOLONS,
    "wide title": "Survey, wave 2, north, final\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n \n"),
    "comments": CLEAN.replace("\n7,", "\n# checked, twice\n7,") + "\x1a",
    "empty columns": each_line(lambda _, line: line + ",,"),
    "index": each_line(lambda number, line: f"{number or ''},{line}"),
    "joined": CLEAN.replace("\n7,", "\n\ufeffclient,age,income,label\n7,"),
    "excel text": CLEAN.replace("007", '="007"'),
    "decomposed": CLEAN.replace("é", "e\u0301"),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def as_lists(dataset):
    return {c: {name: x.tolist() for name, x in dataset[c].items()} for c in dataset}


@pytest.mark.parametrize("name", VARIANTS)
def test_it_reads_as_the_clean_one(name, write):
    assert as_lists(data.read(write(VARIANTS[name]))) == EXPECTED
    assert as_lists(data.read(write(VARIANTS[name]), client_column="CLIENT")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("45", ""), "Row 3, column 'age' is empty"),
        ("Title\n\n" + CLEAN.replace("45", "forty"), "Row 5, column 'age' has 'forty'"),
        (CLEAN.replace("31", "n/a").replace("45", "NA").replace("-2", "?"), "Row 2, column 'age'"),
        (CLEAN.replace("0.25", "inf"), "Row 3, column 'income'"),
        (CLEAN.replace("0.25", "1e999"), "Row 3, column 'income'"),
        (CLEAN.replace("3000", "3_000"), "Row 5, column 'income'"),
        (CLEAN.replace("José", ""), "Row 3, column 'client' has no value"),
        (CLEAN.replace("0.25,no", "0.25,#N/A"), "Row 3, column 'label' has no value"),
        (CLEAN[:-9], "Row 5, column 'income' is empty"),
        (CLEAN.replace("1250.5", "1,250.5"), "Row 2, column 5 has 'yes'"),
        (CLEAN.replace("0.25,no", '0.25,"no'), "Row 3, column 'label' runs on"),
        (CLEAN.replace("age", "Income"), "'income' 2 times"),
        ("client;x;label\na;1,250;u\nb;2,500;v\n", "Row 2, column 'x' has '1,250'.*Set decimal"),
        ("1,2,0\n3,4,1\n", "Add a header"),
        ("client,age,label\n", "no examples"),
        ("", "empty"),
        (b"\x01\x00\x00\x02" * 9, "not text"),
    ],
)
def test_what_cannot_be_read_is_located(content, message, write):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        data.read(write(content))


def test_options_settle_what_the_file_cannot(write):
    path = write("кто;x;zip;note\nя;1,250;01234;\n".encode("cp1251"))
    options = {
        "client_column": "кто",
        "encoding": "cp1251",
        "text_columns": ["zip"],
        "ignore_columns": ["Note"],
    }
    assert as_lists(data.read(path, decimal=",", **options)) == {
        "я": {"x": [1.25], "zip": ["01234"]}
    }
    assert data.read(path, decimal=".", **options)["я"]["x"] == 1250
    with pytest.raises(ValueError, match=r"no column 'clint'.*Did you mean 'client'"):
        data.read(write(CLEAN), client_column="clint")


@pytest.mark.slow
def test_the_decimal_mark_and_the_encoding_may_show_only_far_down(write):
    dataset = data.read(write(("client;x\n" + "a;1,250\n" * 140_000 + "é;0,5\n").encode("cp1252")))
    assert (set(dataset["a"]["x"]), dataset["é"]["x"]) == ({1.25}, 0.5)


def test_a_folder_has_a_file_for_each_client_or_split(write, tmp_path):
    for name in "north", "south":
        write("x,label\n1,a\n2,b\n", f"{name}.csv")
    assert data.read(tmp_path).ids == ("north", "south")
    write(CLEAN, "train.csv")
    write("LABEL,income,age,client\nmaybe,1,2,new\n", "test.csv")
    task = data.load(tmp_path, standardize=False)
    assert task.classes == ["maybe", "no", "yes"]
    assert as_lists(task.test) == {"new": {"x": [[2, 1]], "y": [0]}}
    assert as_lists(task.train)["007"] == {"x": [[31, 1250.5], [-2, 1.125]], "y": [2, 1]}


def test_labels_that_differ_only_in_case_get_a_warning(write):
    with pytest.warns(UserWarning, match="both 'No' and 'no'"):
        data.load(write(CLEAN + "7,1,1,No\n"))


def test_load_standardizes_numbers_and_spells_out_categories(write):
    lines = [f"{i % 3},{1e9 + i},{'ab'[i % 2]},5,{10 * (i % 2) - 1}.0" for i in range(20)]
    path = write("\n".join(["user,big,kind,same,target", *lines]))
    task = data.load(path, test_fraction=0)
    big = (np.arange(20) - 9.5) / np.arange(20).std()
    np.testing.assert_allclose(
        task.train["1"]["x"][:2], [[big[1], 0, 1, 0], [big[4], 1, 0, 0]], 1e-6
    )
    assert (task.classes, task.train["1"]["y"][:2].tolist()) == ([-1, 9], [1, 0])
    assert data.load(path, test_fraction=0, regression=True).train["1"]["y"][:2].tolist() == [9, -1]
    names = write("name,x,label\n" + "".join(f"n{i},1,{i % 2}\n" for i in range(30)))
    with pytest.raises(ValueError, match="'name' has too many different texts"):
        data.load(names)
