"""A simulated shop that exports one partition of events a day and a stock feed, and faults to plant in both."""

import shutil
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distrec
from distrec.workflows.retrain import RetrainResult

FIRST_DATE = date(2024, 1, 1)
DAY_SECONDS = 86_400
USER_COUNT, ITEM_COUNT, MEAN_SESSION_LENGTH = 3000, 300, 3
# Relative traffic by local hour, and from Monday to Sunday.
HOURLY_TRAFFIC = np.array([3, 2, 1, 1, 1, 2, 3, 5, 7, 8, 8, 9, 10, 9, 8, 8, 8, 9, 10, 12, 12, 10, 7, 5])
WEEKDAY_TRAFFIC = (1.1, 1.1, 1.05, 1.05, 1.0, 0.8, 0.9)
# The probability that an item is one of the two successors of the user's previous item, and not a popular one.
SUCCESSOR_PROBABILITY = 0.6


class SimulatedShop:
    """Writes `events/dt=DATE/` and `items.parquet` under `directory`, and retrains `registry/` from them.

    Args:
        time_zone: The zone whose midnight separates the partitions.
        late_fraction: The fraction of events that arrive in a partition one to three days after their own.
        sort_column: The order of a partition's rows.
    """

    def __init__(
        self,
        directory: Path,
        seed: int = 0,
        time_zone: str = "UTC",
        late_fraction: float = 0.0,
        sort_column: str = "timestamp",
        events_per_day: int = 600,
    ) -> None:
        self.directory, self.time_zone, self.rng = directory, ZoneInfo(time_zone), np.random.default_rng(seed)
        self.late_fraction, self.sort_column, self.events_per_day = late_fraction, sort_column, events_per_day
        self.day_count = 0
        self.item_ids = np.char.add("sku-", self.rng.permutation(ITEM_COUNT).astype(str))
        self.popularity = (weights := 1 / np.arange(5, ITEM_COUNT + 5)) / weights.sum()
        self.successors = self.rng.integers(ITEM_COUNT, size=(ITEM_COUNT, 2))
        self.last_items = self.rng.choice(ITEM_COUNT, USER_COUNT, p=self.popularity)
        self.in_stock = np.ones(ITEM_COUNT, bool)
        self._late_rows: dict[int, list[tuple[str, str, int]]] = {}
        directory.mkdir(parents=True, exist_ok=True)
        self.write_stock_feed(self.in_stock)

    def get_midnight(self, day: int) -> int:
        return int(datetime.combine(FIRST_DATE + timedelta(day), time(), self.time_zone).timestamp())

    def get_partition_file(self, day: int) -> Path:
        return self.directory / f"events/dt={FIRST_DATE + timedelta(day)}/part-0.parquet"

    def add_day(self, traffic: float = 1.0, skew_seconds: int = 0, promoted_fraction: float = 0.0) -> Path:
        """Export the next day, and return its file.

        Args:
            traffic: The multiple of the weekday's usual number of events.
            skew_seconds: The error of the clock of one session.
            promoted_fraction: The fraction of sessions that start with one promoted item.
        """
        day, rng = self.day_count, self.rng
        self.day_count += 1
        session_count = rng.poisson(self.events_per_day * traffic * WEEKDAY_TRAFFIC[day % 7] / MEAN_SESSION_LENGTH)
        hours = rng.choice(24, session_count, p=HOURLY_TRAFFIC / HOURLY_TRAFFIC.sum()) + rng.random(session_count)
        promoted_item, skewed_session = rng.integers(ITEM_COUNT), rng.integers(max(session_count, 1))
        rows = self._late_rows.pop(day, [])
        for session, hour in enumerate(np.sort(hours)):
            user, timestamp = rng.integers(USER_COUNT), self.get_midnight(day) + int(hour * 3600)
            skew = skew_seconds if session == skewed_session else 0
            is_late = rng.random() < self.late_fraction
            target_rows = self._late_rows.setdefault(day + rng.integers(1, 4), []) if is_late else rows
            for position in range(rng.geometric(1 / MEAN_SESSION_LENGTH)):
                is_promoted = position == 0 and rng.random() < promoted_fraction
                item = self.last_items[user] = promoted_item if is_promoted else self._draw_item(self.last_items[user])
                timestamp += int(rng.integers(5, 300))
                if timestamp < self.get_midnight(day + 1):
                    target_rows.append((f"user-{user}", self.item_ids[item], timestamp + skew))
        table = pa.table(list(zip(*rows, strict=True)), names=["user_id", "item_id", "timestamp"])
        (file := self.get_partition_file(day)).parent.mkdir(parents=True)
        pq.write_table(table.sort_by(self.sort_column), file)
        (file.parent / "_SUCCESS").touch()
        return file

    def add_days(self, count: int, traffic: float = 1.0) -> None:
        for _ in range(count):
            self.add_day(traffic)

    def expire_partitions(self, kept_days: int) -> None:
        for partition in sorted((self.directory / "events").iterdir())[:-kept_days]:
            shutil.rmtree(partition)

    def write_stock_feed(self, in_stock: np.ndarray) -> None:
        items = pa.table({"item_id": self.item_ids, "in_stock": in_stock.astype(int)})
        pq.write_table(items, self.directory / "items.parquet")

    def retrain_model(self, **arguments: object) -> RetrainResult:
        events, items, registry = (self.directory / name for name in ("events", "items.parquet", "registry"))
        return distrec.retrain("pairs", events, items, registry, quiet=True, **arguments)

    def plant_fault(self, kind: str) -> Callable[[], object]:
        """Corrupt the newest partition or the stock feed with one of `FAULTS`. Returns the function that repairs it."""
        file = self.get_partition_file(self.day_count - 1)
        table = pq.ParquetFile(file).read()
        match kind:
            case "cut short":
                pq.write_table(table[: int(len(table) * self.rng.uniform(0.05, 0.4))], file)
            case "scrambled items":
                shuffled_items = table["item_id"].take(self.rng.permutation(len(table)))
                pq.write_table(table.set_column(1, "item_id", shuffled_items), file)
            case "doubled export":
                return Path(shutil.copy(file, file.with_name("part-1.parquet"))).unlink
            case "empty stock feed":
                self.write_stock_feed(np.zeros(ITEM_COUNT, bool))
                return lambda: self.write_stock_feed(self.in_stock)
            case _:
                raise ValueError(f"unknown fault {kind!r}")
        return lambda: pq.write_table(table, file)

    def _draw_item(self, previous_item: int) -> int:
        if self.rng.random() < SUCCESSOR_PROBABILITY:
            return self.successors[previous_item, self.rng.integers(2)]
        return self.rng.choice(ITEM_COUNT, p=self.popularity)


FAULTS = ("cut short", "scrambled items", "empty stock feed", "doubled export")
