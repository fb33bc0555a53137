import pytest

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool


@pytest.fixture
def read_file(tmp_path):
    """A function that writes `content` to the file `name`, and reads it as a pool with `settings`."""

    def write_and_read(name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_pool(path, Settings(shots=0, **settings))

    return write_and_read
