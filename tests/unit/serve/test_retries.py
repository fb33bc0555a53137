"""The responses to the errors of a Serve handle."""

import asyncio

import pytest
from ray.exceptions import ActorDiedError
from ray.serve.exceptions import BackPressureError
from starlette.exceptions import HTTPException

from shotcaller.serve.app import MAX_ATTEMPT_COUNT, send_with_retries


class FailingHandle:
    """A handle whose every call raises `error`."""

    def __init__(self, error):
        self.error = error
        self.call_count = 0

    async def remote(self, _request):
        self.call_count += 1
        raise self.error


@pytest.mark.parametrize(
    ("error", "status", "call_count"), [(ActorDiedError(), 503, MAX_ATTEMPT_COUNT), (BackPressureError(1, 1), 429, 1)]
)
def test_persistent_error_ends_retries(error, status, call_count):
    handle = FailingHandle(error)
    with pytest.raises(HTTPException) as error_info:
        asyncio.run(send_with_retries(handle, None))
    assert error_info.value.status_code == status
    assert handle.call_count == call_count
