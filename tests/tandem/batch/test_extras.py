import pytest

from tandem.batch.errors import BatchError
from tandem.batch.extras import require


def test_a_missing_library_gives_the_command_that_installs_its_extra():
    with pytest.raises(BatchError, match=r"Reading needs absent .* pip install .*/.*\[parquet\]'$"):
        require("absent", "parquet", "Reading")
