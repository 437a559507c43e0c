"""Time distrec's reader beside `pyarrow.csv.read_csv` on one clean event log."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distrec.config.reading import ReaderConfig
from distrec.data.schema import columns as c
from distrec.data.sources import build_read_plan, read_all


def write_log(path: Path, row_count: int, ids: str, times: str) -> None:
    random = np.random.default_rng(0)
    users, items = (pa.array(random.integers(count, size=row_count)) for count in (1_000_000, 100_000))
    if ids != "integers":
        users, items = (
            pc.binary_join_element_wise(p, x.cast(pa.string()), "") for p, x in (("u", users), ("i", items))
        )
    seconds = pa.array(random.integers(1_600_000_000, 1_700_000_000, size=row_count))
    table = pa.table(
        {c.USER: users, c.ITEM: items, c.TIME: seconds.cast(pa.timestamp("s")) if times == "iso" else seconds}
    )
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="needed" if ids == "quoted" else "none"))


def time_reader(read: Callable[[], pa.Table], row_count: int) -> float:
    start = time.perf_counter()
    table = read()
    elapsed = time.perf_counter() - start
    assert len(table) == row_count
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--ids", choices=("text", "quoted", "integers"), default="text")
    parser.add_argument("--times", choices=("epoch", "iso"), default="epoch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events.csv")
        write_log(path, options.rows, options.ids, options.times)
        readers = (
            lambda: csv.read_csv(path),
            lambda: read_all(build_read_plan(path, ReaderConfig(), (c.USER, c.ITEM), (c.TIME,))),
        )
        # In turns, so that other load on the machine falls on both alike.
        arrow, ours = np.median([[time_reader(read, options.rows) for read in readers] for _ in range(3)], axis=0)
    print(f"{options.rows:,} rows, {pa.cpu_count()} threads, median of 3")
    print(f"pyarrow.csv.read_csv {arrow:.2f} s, distrec {ours:.2f} s, ratio {ours / arrow:.2f}")


if __name__ == "__main__":
    main()
