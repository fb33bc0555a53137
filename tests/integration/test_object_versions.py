"""Objects that change while they are read."""

import pytest

from shotcaller import ShotcallerError
from shotcaller.data.readers import read_records


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(bucket, monkeypatch):
    monkeypatch.setattr("shotcaller.data.formats.streams.READ_BUFFER_BYTES", 2**16)
    file = bucket / "pool.csv"
    file.write_bytes(b"input,output\n" + b"a,old\n" * 100_000)
    records = read_records(str(file))
    next(records)
    file.write_bytes(b"input,output\n" + b"a,new\n" * 100_000)
    with pytest.raises(ShotcallerError, match="changed while it was being read"):
        list(records)
