"""Retrain `pairs` night after night on a simulated shop, with ordinary events and planted faults.

Ordinary events, per 365 nights: partitions cut in a time zone that the seed selects, which expire after 30 days and
later after 14; 3% late events; a skewed clock on one day in five; daily changes in stock; 8 holidays with a third of
the traffic; 4 eightfold spikes, of which every other one promotes an item; 2 drops to half that last 40 days; and
5 runs of one to six missed nights. There are 16 faults. Those that last two nights include the second night's run.

The exit code is 1 unless 98% of the healthy nights are promoted, no fault is, and every night after a repair is.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.simulated_shop import DAY_SECONDS, FAULTS, ITEM_COUNT, SimulatedShop

TIME_ZONES = ("America/New_York", "UTC", "Asia/Kolkata", "America/Los_Angeles", "Australia/Sydney")
HISTORY_DAYS, DROP_DAYS = 16, 40
SKEWS = (2, 3 * 3600, 14 * 3600, 3 * DAY_SECONDS, 365 * DAY_SECONDS, -DAY_SECONDS, -3650 * DAY_SECONDS)
MIN_PROMOTED_FRACTION = 0.98


@dataclass
class NightPlan:
    traffic: float = 1.0
    promoted_fraction: float = 0.0
    is_missed: bool = False
    # The fault that is planted on this night, and the number of nights that it lasts.
    fault: str | None = None
    fault_nights: int = 0
    labels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NightOutcome:
    night: int
    labels: list[str]
    fault: str | None
    follows_repair: bool
    promoted: bool
    reason: str


def plan_nights(night_count: int, rng: np.random.Generator) -> list[NightPlan]:
    """Ordinary events fall independently of each other and of the faults. A short run has at least one of each."""
    plans = [NightPlan() for _ in range(night_count)]

    def draw_nights(count_per_year: int) -> list[int]:
        return rng.choice(night_count, max(1, count_per_year * night_count // 365), replace=False).tolist()

    def scale_traffic(selected: list[NightPlan], factor: float, label: str) -> None:
        for plan in selected:
            plan.traffic *= factor
            plan.labels.append(label)

    scale_traffic([plans[night] for night in draw_nights(8)], 1 / 3, "holiday")
    for index, night in enumerate(draw_nights(4)):
        scale_traffic([plans[night]], 8, "promotion" if index % 2 else "spike")
        plans[night].promoted_fraction = 0.5 * (index % 2)
    drop_nights = {night for start in draw_nights(2) for night in range(start, min(start + DROP_DAYS, night_count))}
    scale_traffic([plans[night] for night in drop_nights], 0.5, "drop")
    for start in draw_nights(5):
        for plan in plans[start : start + rng.integers(1, 7)]:
            plan.is_missed = True
    fault_count = max(len(FAULTS), 16 * night_count // 365)
    for index, nights in enumerate(np.array_split(np.arange(night_count), fault_count)):
        plan = plans[rng.choice(nights[:-2])]
        plan.fault, plan.fault_nights, plan.is_missed = FAULTS[index % len(FAULTS)], int(rng.integers(1, 3)), False
    return plans


def simulate_nights(directory: Path, night_count: int, seed: int, sort_column: str) -> Iterator[NightOutcome]:
    rng = np.random.default_rng([seed, 1])
    shop = SimulatedShop(directory, seed, TIME_ZONES[seed % len(TIME_ZONES)], 0.03, sort_column)
    shop.add_days(HISTORY_DAYS)
    assert shop.retrain_model().promoted
    fault, repair, repair_night, follows_repair = None, None, 0, False
    for night, plan in enumerate(plan_nights(night_count, rng)):
        if repair and night == repair_night:
            repair()
            fault, repair, follows_repair = None, None, True
        shop.add_day(plan.traffic, int(rng.choice(SKEWS)) if rng.random() < 0.2 else 0, plan.promoted_fraction)
        shop.expire_partitions(30 if night < night_count // 2 else 14)
        if fault != "empty stock feed":
            shop.in_stock = rng.random(ITEM_COUNT) > 0.05
            shop.write_stock_feed(shop.in_stock)
        if plan.fault:
            fault, repair, repair_night = plan.fault, shop.plant_fault(plan.fault), night + plan.fault_nights
        if not plan.is_missed:
            result = shop.retrain_model()
            yield NightOutcome(night, plan.labels, fault, follows_repair, result.promoted, result.record["reason"])
            follows_repair = False


def is_wrong(outcome: NightOutcome) -> bool:
    return outcome.promoted == bool(outcome.fault)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sort-by", choices=("timestamp", "user_id"), default="timestamp", help="a partition's rows")
    options, outcomes = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as directory:
        for outcome in simulate_nights(Path(directory), options.nights, options.seed, options.sort_by):
            outcomes.append(outcome)
            if outcome.fault or not outcome.promoted:
                labels = ", ".join([outcome.fault or "healthy", *outcome.labels])
                print(f"{'WRONG ' * is_wrong(outcome)}night {outcome.night} ({labels}): {outcome.reason}", flush=True)
    groups = {
        "healthy nights": [each.promoted for each in outcomes if not each.fault],
        "nights with a fault": [each.promoted for each in outcomes if each.fault],
        "nights after a repair": [each.promoted for each in outcomes if each.follows_repair and not each.fault],
    }
    for name, promoted in groups.items():
        print(f"Promoted {sum(promoted)} of {len(promoted)} {name} ({np.mean(promoted):.1%})")
    print(f"{time.process_time():.0f} CPU seconds")
    healthy, faulty, repaired = groups.values()
    sys.exit(int(np.mean(healthy) < MIN_PROMOTED_FRACTION or any(faulty) or not all(repaired)))


if __name__ == "__main__":
    main()
