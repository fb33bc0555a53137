"""CSV exports."""

import csv
import io

import pytest

from shotcaller.jobs.reports.exports import encode_csv


@pytest.mark.parametrize("text", ["=1+1", "\t=1+1", "\r\n@SUM(A1)", " -A1", "\uff1d1+1"])
def test_text_that_a_spreadsheet_would_evaluate_is_quoted(text):
    content = encode_csv([{text: text, "number": -1, "word": "a=b"}]).decode()
    assert list(csv.reader(io.StringIO(content))) == [[f"'{text}", "number", "word"], [f"'{text}", "-1", "a=b"]]
