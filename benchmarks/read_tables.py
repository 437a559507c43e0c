"""Compare distrec's reader with the libraries' own scans: large Delta and Iceberg tables, and many tiny files.

Prints the median CPU and wall seconds of three runs. `memory` prints the peak RSS of streaming a table at two sizes.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, write_deltalake
from pyarrow import csv, dataset, parquet
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable

from distrec.config.reading import ReaderConfig
from distrec.data import sources
from distrec.data.schema import columns as c

ROWS_PER_FILE = 1_000_000
ROWS_PER_TINY_FILE = 20
Scan = Callable[[], pa.Table]


def generate_events(row_count: int, seed: int, integer_ids: bool) -> pa.Table:
    random = np.random.default_rng(seed)
    ids = [pa.array(random.integers(count, size=row_count)) for count in (1_000_000, 100_000)]
    if not integer_ids:
        ids = [
            pc.binary_join_element_wise(prefix, x.cast(pa.string()), "") for prefix, x in zip("ui", ids, strict=True)
        ]
    times = pa.array(random.integers(1_600_000_000, 1_700_000_000, size=row_count) * 10**6, pa.timestamp("us", "UTC"))
    return pa.table([*ids, times], [c.USER, c.ITEM, c.TIME])


def write_input(kind: str, root: Path, row_count: int, file_count: int, integer_ids: bool = False) -> dict[str, Scan]:
    """Write the input, and return the library's own scans of it by name."""
    root.mkdir()
    tables = (generate_events(ROWS_PER_FILE, seed, integer_ids) for seed in range(row_count // ROWS_PER_FILE))
    if kind == "delta":
        for table in tables:
            write_deltalake(root, table, mode="append")
        return {
            "to_pyarrow_dataset": lambda: DeltaTable(root).to_pyarrow_dataset().to_table(),
            "scan": lambda: pa.table(DeltaTable(root).scan()),
        }
    if kind == "iceberg":
        catalog = SqlCatalog("benchmark", uri=f"sqlite:///{root}.db")
        catalog.create_namespace("logs")
        created = catalog.create_table("logs.events", generate_events(1, 0, integer_ids).schema, str(root))
        for table in tables:
            created.append(table)
        return {"scan": lambda: StaticTable.from_metadata(created.metadata_location).scan().to_arrow()}
    file_format = kind.removeprefix("tiny-")
    write_file = {"csv": csv.write_csv, "parquet": parquet.write_table}[file_format]
    events = generate_events(file_count * ROWS_PER_TINY_FILE, 0, integer_ids)
    for index in range(file_count):
        write_file(events.slice(index * ROWS_PER_TINY_FILE, ROWS_PER_TINY_FILE), root / f"{index}.{file_format}")
    return {"pyarrow.dataset": lambda: dataset.dataset(root, format=file_format).to_table()}


def plan_input(root: Path) -> sources.ReadPlan:
    return sources.build_read_plan(root, ReaderConfig(), (c.USER, c.ITEM), (c.TIME,))


def time_scan(scan: Scan) -> tuple[float, float, int]:
    cpu, wall = time.process_time(), time.perf_counter()
    row_count = len(scan())
    return time.process_time() - cpu, time.perf_counter() - wall, row_count


def compare_scans(kind: str, root: Path, library_scans: dict[str, Scan]) -> None:
    scans = (*library_scans.values(), lambda: sources.read_all(plan_input(root)))
    # In turns, so that other load on the machine affects both alike.
    *results, (cpu, wall, row_count) = np.median([[time_scan(scan) for scan in scans] for _ in range(3)], axis=0)
    print(f"{kind}, {row_count:,.0f} rows: distrec {cpu:.2f} CPU s, {wall:.2f} s")
    for name, (library_cpu, library_wall, library_row_count) in zip(library_scans, results, strict=True):
        assert library_row_count == row_count
        ratios = f"ratios {cpu / library_cpu:.2f} and {wall / library_wall:.2f}"
        print(f"  {name}: {library_cpu:.2f} CPU s, {library_wall:.2f} s; {ratios}", flush=True)


def measure_streaming(root: Path) -> str:
    plan = plan_input(root)
    row_count = sum(len(table) for split in plan.splits for table in sources.read_split(plan, split))
    # Unlike ru_maxrss, VmHWM is not inherited from the parent process.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return f"{row_count:,} rows, peak {int(peak.split()[1]) >> 10} MiB"


def main() -> None:
    kinds = ["delta", "iceberg", "tiny-csv", "tiny-parquet", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=kinds)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--integer-ids", action="store_true")
    options = parser.parse_args()
    for kind in options.kinds or kinds:
        with tempfile.TemporaryDirectory() as directory:
            if kind != "memory":
                root = Path(directory, kind)
                compare_scans(kind, root, write_input(kind, root, options.rows, options.files, options.integer_ids))
                continue
            for table_format in kinds[:2]:
                for row_count in (options.rows // 5, options.rows * 2):
                    write_input(table_format, root := Path(directory, f"{table_format}-{row_count}"), row_count, 0)
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                        print(f"{table_format}: {pool.submit(measure_streaming, root).result()}", flush=True)


if __name__ == "__main__":
    main()
