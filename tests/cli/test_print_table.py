import csv
import io
import json

import click
import pytest

from eventpregel.cli.formatting import print_table

ROWS = [("注文", 1200, None), ("a\nb\x1b", -5, {"k": [1]})]


def printed(capsys, rows, **form):
    print_table(["name", "amount", "more"], iter(rows), **form)
    return capsys.readouterr().out


def test_columns_line_up_and_text_cannot_forge_a_line(capsys):
    assert printed(capsys, ROWS).splitlines() == [
        "name      amount  more",
        "注文        1200",
        'a\\nb\\x1b      -5  {"k": [1]}',
    ]


def test_json_and_csv_hold_the_cells_whole(capsys):
    assert [tuple(row.values()) for row in json.loads(printed(capsys, ROWS, as_json=True))] == ROWS
    assert list(csv.reader(io.StringIO(printed(capsys, ROWS, as_csv=True)))) == [
        ["name", "amount", "more"],
        ["注文", "1200", ""],
        ["a\nb\x1b", "-5", '{"k": [1]}'],
    ]
    assert printed(capsys, [], as_csv=True) == "name,amount,more\r\n"
    with pytest.raises(click.UsageError, match="not both"):
        printed(capsys, ROWS, as_csv=True, as_json=True)


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t1", "\r1", " =A1", "\uff1d1"]
)
def test_csv_keeps_a_formula_as_text(capsys, text):
    output = printed(capsys, [(text, -1.5, "a=b")], as_csv=True)
    assert list(csv.reader(io.StringIO(output, newline="")))[1] == [f"'{text}", "-1.5", "a=b"]
