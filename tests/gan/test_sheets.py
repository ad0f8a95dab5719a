"""Points in a .csv, as spreadsheets and scripts save them."""

import csv
from pathlib import Path

import numpy as np
import pytest

from gan.data import sheets
from gan.system.errors import UserError

CLEAN = "width,größe\n1.5,-2\n3,4e3\n5,6\n"
POINTS = [[1.5, -2], [3, 4000], [5, 6]]
QUICK = "train --batch-size 8 --steps 1 --samples 20"


def read(text, header=None, encoding="utf-8"):
    Path("a.csv").write_bytes(text.encode(encoding))
    values, columns = sheets.read(Path("a.csv"), header)
    return values.tolist(), columns


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: "\n" + text.replace("\n", "\n\n,\n"),
        lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    ],
)
def test_other_spellings_give_the_clean_result(change):
    assert read(change(CLEAN)) == (POINTS, ["width", "größe"])
    assert read(change(CLEAN.partition("\n")[2])) == (POINTS, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x;y\n1,5;2\n3;4\n", "column 'x' has '1,5' on line 2.*no decimal comma"),
        ('x,y\n1,2\n"1,234",4\n', "'1,234' on line 3.*grouping"),
        ("x,y\n1,5,2,5\n", "line 2 has 4 cells and line 1 has 2.*no decimal commas"),
        ("1 2\n3 4\n", "put commas between the columns"),
        ("My data\nx,y\n1,2\n", "line 2 has 2 cells and line 1 has 1.*no title"),
        ("My data,\n1,2\n3,4\n", "no title"),
        ("x,y\n1,2\nTotal,2\n", "column 'x' has 'Total' on line 3"),
        ("x,species\n1,setosa\n", "column 'species' has 'setosa' on line 2.*text column"),
        ("1,setosa\n2,setosa\n", "column 2 has 'setosa'"),
        ("x,y\n1,2\n,4\n", "column 'x' has '' on line 3.*gaps"),
        ("x,y\n1,2\n3,\n", "column 'y' has '' on line 3.*gaps"),
        ("x,y\n1,2\n3,NaN\n", "column 'y' has 'NaN' on line 3"),
        (",x,y\n0,1,2\n1,3,4\n", "column 1 has no name.*numbers the rows"),
        ("0,1\n1.5,2\n3,4\n", "--header or --no-header"),
        ("1,NA\n3,4\n", "--header or --no-header"),
        ("NA,NA\n3,4\n", "--header or --no-header"),
        ("2019,2020,2021\n2500,1900,2040\n", "--header or --no-header"),
        ("400.5,532\n" + "0.1,0.2\n0.3,0.4\n" * 5, "--header or --no-header"),
        ("x,y\n", "fewer than two rows"),
        ("", "fewer than two rows"),
    ],
)
def test_anything_else_is_refused_with_its_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        read(CLEAN, encoding=encoding)


def test_a_name_may_hold_a_line_break():
    assert read('a;"b\n(cm)"\n1;2\n3;4') == ([[1, 2], [3, 4]], ["a", "b\n(cm)"])


def test_a_file_against_itself_has_no_estimate_and_no_pixel_range(run, scored):
    np.savetxt("a.csv", np.random.default_rng(0).random((30, 2)), delimiter=",")
    assert "estimate" not in scored("a.csv a.csv")
    assert "holds no images" in run("score a.csv a.csv --pixel-range-a 0 1", status=1)


def test_the_header_flag_is_obeyed():
    assert read("0,1\n2,3\n", header=False) == ([[0, 1], [2, 3]], None)
    assert read("2019,2020\n2,3\n", header=True) == ([[2, 3]], ["2019", "2020"])


def test_samples_keep_the_column_names_as_text_and_read_back(run, scored):
    names = ["größe, cm", "=1+1", "-x", "@a", "+b", "2019", "1-2", "a;=b"]
    with open("real.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([names, *np.random.default_rng(0).random((30, 8)).tolist()])
    run(f"{QUICK} --data real.csv --header --out r")
    for ending in ("csv", "npz"):
        run(f"sample r --count 70 --out fakes.{ending}")
    first_line = Path("fakes.csv").read_text(encoding="utf-8").splitlines()[0]
    assert first_line == """\ufeff"größe, cm","'=1+1","'-x","'@a","'+b","'2019","'1-2","a;=b\""""
    values, columns = sheets.read(Path("fakes.csv"), None)
    assert (values.tolist(), columns) == (np.load("fakes.npz")["points"].tolist(), names)
    assert scored("r real.csv")["columns"] == "standardised"


def test_columns_in_another_order_are_not_compared(run):
    Path("a.csv").write_text("x,y\n1,2\n3,5\n")
    Path("b.csv").write_text("y,x\n2,1\n5,3\n")
    run(f"{QUICK} --data a.csv --out r")
    for line in ("score a.csv b.csv", "score r b.csv", "evaluate r --data b.csv"):
        assert "'x' on one side and 'y' on the other" in run(line, status=1)
