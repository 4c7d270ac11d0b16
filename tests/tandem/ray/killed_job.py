"""The driver of test_workers.py."""

import sys
from pathlib import Path

import pyarrow.parquet as pq
import ray

from tandem.ray import Captioner
from tests.tandem.batch.jobs import SHORT_CAPTIONS
from tests.tandem.ray.local_ray import start_ray

address, source, output = sys.argv[1:]
start_ray()
context = ray.data.DataContext.get_current()
context.retried_map_errors, context.max_map_retries = ["BatchStopped"], 3
# read_parquet would join these small files into one block.
blocks = [pq.read_table(file) for file in sorted(Path(source).iterdir())]
ray.data.from_arrow(blocks).map_batches(
    Captioner,
    fn_constructor_args=[address],
    fn_constructor_kwargs=SHORT_CAPTIONS | {"concurrency": 1, "outage_timeout": 0},
    batch_size=2,
    compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
).write_parquet(output)
