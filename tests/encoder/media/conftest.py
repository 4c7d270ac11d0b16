from itertools import count

import pytest

from tests.support.media.drawing import Upload


@pytest.fixture
def upload(tmp_path):
    names = count()
    return lambda data: Upload(tmp_path / f"upload-{next(names)}", data)
