import io
from types import SimpleNamespace

import av

from tandem_core.runtime.pyav import demux
from tests.support.messages import clip


def test_stopping_early_closes_pyavs_generator():
    with av.open(io.BytesIO(clip(1, frames=4))) as container:
        stream = container.streams.video[0]
        pyavs = container.demux(stream)
        packets = demux(SimpleNamespace(demux=lambda _: pyavs), stream)
        assert next(packets).size

        del packets

        assert list(pyavs) == []
