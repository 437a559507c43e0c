"""The promotion gate on a simulated shop's daily partitions: ordinary events pass, and faults are refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrec
from benchmarks.gate_simulation import is_wrong, simulate_nights
from benchmarks.simulated_shop import DAY_SECONDS, FAULTS, ITEM_COUNT, SimulatedShop
from distrec.artifacts.registry import ModelRegistry
from distrec.data.schema.columns import DAY
from distrec.workflows import candidate, gate_model_checks
from distrec.workflows.promotion_gate import MAX_REFUSED_NIGHTS, FailedCheck, PromotionGate


def create_shop(directory, history_days=16, **options):
    shop = SimulatedShop(directory, **options)
    shop.add_days(history_days)
    assert shop.retrain_model().promoted
    return shop


@pytest.fixture
def shop(tmp_path):
    return create_shop(tmp_path)


def run_night(shop, traffic=1.0, kept_days=1000, **options):
    shop.add_day(traffic, **options)
    shop.expire_partitions(kept_days)
    return shop.retrain_model()


def assert_promoted(result):
    assert result.promoted, result.record["reason"]


def assert_refused(result, reason):
    assert (result.record["verdict"], result.promoted) == ("refused", False), result.record["reason"]
    assert reason in result.record["reason"]


def get_retrain_arguments(shop):
    paths = {"--events": "events", "--items": "items.parquet", "--registry": "registry"}
    return ["retrain", "pairs", *(f"{option}={shop.directory / name}" for option, name in paths.items())]


def test_expired_days_are_not_a_loss_after_a_holiday_missed_nights_or_a_spike(tmp_path):
    shop = SimulatedShop(tmp_path, time_zone="Asia/Tokyo", late_fraction=0.03)
    shop.add_day(traffic=8)
    shop.add_days(29)
    assert_promoted(shop.retrain_model())
    assert_promoted(run_night(shop, kept_days=30))
    shop.add_days(6)
    assert_promoted(run_night(shop, kept_days=30))
    assert_promoted(run_night(shop, traffic=1 / 3, kept_days=14))
    assert_promoted(run_night(shop, kept_days=14))


def test_days_lost_from_the_middle_or_almost_all_days_are_refused(shop):
    for day in range(5, 10):
        shutil.rmtree(shop.get_partition_file(day).parent)
    assert_refused(run_night(shop), "gate.least_size")
    assert_refused(run_night(shop, kept_days=3), "number of days in the input fell from 16 to 3")


@pytest.mark.parametrize("is_partitioned", [True, False])
def test_time_zones_and_skewed_clocks_cost_no_night(tmp_path, is_partitioned):
    shop = SimulatedShop(tmp_path, time_zone="America/New_York")
    shop.add_days(15)
    for skew_seconds in (0, 365 * DAY_SECONDS, 20 * 3600, 0):
        file = shop.add_day(skew_seconds=skew_seconds)
        midnight = shop.get_midnight(shop.day_count)
        next_day_event = pa.table({"user_id": ["user-0"], "item_id": ["sku-0"], "timestamp": [midnight + 2]})
        pq.write_table(next_day_event, file.with_name("part-1.parquet"))
        events = tmp_path / "events" if is_partitioned else pq.read_table(tmp_path / "events", partitioning=None)
        result = distrec.retrain("pairs", events, None, tmp_path / "registry", quiet=True)
        assert_promoted(result)
        assert result.record["data"]["newest"] / 1e9 == pytest.approx(midnight, abs=3600)


@pytest.mark.parametrize(("sort_column", "lost_nights"), [("timestamp", 0), ("user_id", 1)])
def test_a_holiday_or_a_lasting_drop_costs_at_most_one_night(tmp_path, sort_column, lost_nights):
    shop = create_shop(tmp_path, sort_column=sort_column)
    holiday = [run_night(shop, traffic).promoted for traffic in (1 / 3, 1)]
    assert holiday == [not lost_nights, True]
    shop.add_day()
    drop = [run_night(shop, 0.5).promoted for _ in range(3)]
    assert drop == [not lost_nights, True, True]


@pytest.mark.parametrize(("sort_column", "reason"), [("timestamp", "cut short"), ("user_id", "gate.least_day")])
def test_a_truncated_partition_is_refused_in_any_row_order(tmp_path, sort_column, reason):
    shop = create_shop(tmp_path, sort_column=sort_column, time_zone="America/New_York")
    table = pq.ParquetFile(file := shop.add_day()).read()
    pq.write_table(table[: len(table) // 3], file)
    assert_refused(shop.retrain_model(), reason)
    pq.write_table(table, file)
    assert_promoted(shop.retrain_model())


def test_a_gap_that_cannot_be_repaired_stops_blocking(shop):
    shop.add_day()
    shop.plant_fault("cut short")
    results = [shop.retrain_model(), *(run_night(shop) for _ in range(3))]
    assert [result.promoted for result in results] == [False, False, False, True]
    assert "accepted on night 3 that 2024-01-17 has" in results[-1].record["reason"]


@pytest.mark.parametrize(("fault", "reason"), [("scrambled items", "shuffled"), ("doubled export", "duplicates")])
def test_a_fault_is_refused_behind_missed_nights_until_it_is_repaired(shop, fault, reason):
    shop.add_day()
    repair_fault = shop.plant_fault(fault)
    shop.add_days(4)
    assert_refused(shop.retrain_model(), reason)
    repair_fault()
    assert_promoted(run_night(shop))


def test_failures_expire_by_nights_and_not_by_runs():
    def run_gate(record, watermark, check):
        gate = PromotionGate(record, watermark, force=False)
        gate.add_failures([check])
        return vars(gate.create_verdict())

    def count_refusals(interval, check):
        record, verdicts = None, []
        for run in range(12):
            verdicts.append((record := run_gate(record, run * interval, check))["verdict"])
        return verdicts.count("refused")

    lasting_change = FailedCheck("history", "rows were purged", MAX_REFUSED_NIGHTS)
    assert count_refusals(DAY, lasting_change) == MAX_REFUSED_NIGHTS
    assert count_refusals(DAY // 24, lasting_change) == 12
    assert count_refusals(DAY, FailedCheck("no items", "nothing is available")) == 12


def test_an_empty_stock_feed_is_refused_and_force_overrides_the_refusal(shop, cli):
    shop.add_day()
    shop.plant_fault("empty stock feed")
    output = cli(*get_retrain_arguments(shop)).out
    assert "v2 refused: the number of available items in the item file fell from 300 to 0" in output
    assert "--force" in output
    assert len(distrec.load(shop.directory / "registry").recommend("user-1")) == 10

    output = cli(*get_retrain_arguments(shop), "--force").out
    assert "v3 is promoted" in output
    assert "forced although the lists of all 200 sampled users are empty" in output
    assert "Nothing has changed since v3" in cli(*get_retrain_arguments(shop), "--force").out


def test_an_empty_list_says_why(shop, cli):
    registry = shop.directory / "registry"
    model = distrec.load(registry)
    with pytest.warns(UserWarning, match="The list is empty: every one of the 1 available items is in the user's"):
        assert not model.recommend(history=["sku-1"], available=["sku-1"], exclude_seen=True)
    with pytest.warns(UserWarning, match="2 of the lists are empty: no item is available according to `available`"):
        assert not model.recommend(["user-1", "user-2"], available=[])

    shop.plant_fault("empty stock feed")
    assert_promoted(shop.retrain_model(force=True))
    reason = "The list is empty: no item is available according to the item file"
    assert reason in cli("recommend", registry, "--user", "user-1").err
    with pytest.warns(UserWarning, match=reason):
        assert not distrec.load(registry).recommend("user-1")


def test_a_first_version_without_available_items_is_refused(tmp_path):
    shop = SimulatedShop(tmp_path)
    shop.add_days(2)
    shop.plant_fault("empty stock feed")
    assert_refused(shop.retrain_model(), "available items in the item file is 0")


def test_force_trains_without_new_events_and_respects_a_hold(shop, cli):
    assert_promoted(shop.retrain_model(force=True, seed=1))
    cli("models", "rollback", shop.directory / "registry")
    shop.add_day()
    result = shop.retrain_model(force=True)
    assert (result.record["verdict"], result.current, result.held) == ("passed", "v1", True)


def test_a_large_fall_in_available_items_is_refused(shop):
    shop.write_stock_feed(np.arange(ITEM_COUNT) < 100)
    assert_refused(run_night(shop), "fell from 300 to 100")
    assert_refused(shop.retrain_model(seed=1), "fell from 300 to 100")


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({}, []),
        ({"mean_length": 6}, ["list length"]),
        ({"distinct_items": 12}, ["list variety"]),
        ({"users": 10, "distinct_items": 40}, []),
    ],
)
def test_short_or_uniform_lists_fail(changes, keys):
    previous = {"users": 200, "mean_length": 10, "distinct_items": 250}
    assert [check.key for check in gate_model_checks.check_recommendations(previous | changes, previous)] == keys


def test_a_change_of_the_item_file_alone_refreshes_the_catalog_without_training(shop, monkeypatch):
    registry = shop.directory / "registry"
    model_registry, before = ModelRegistry(str(registry)), distrec.load(registry).recommend("user-1", k=11)
    top_item, *other_items = before["item_id"].to_pylist()
    shop.write_stock_feed(shop.item_ids != top_item)
    with monkeypatch.context() as patch:
        patch.delattr(candidate, "get_task")
        result = shop.retrain_model()
        assert_promoted(result)
        assert "without training" in result.record["reason"]
        assert distrec.load(registry).recommend("user-1")["item_id"].to_pylist() == other_items
        assert model_registry.open_version("v1").digest != model_registry.open_version("v2").digest
        assert not shop.retrain_model().changed

        shop.write_stock_feed(shop.in_stock)
        assert_promoted(shop.retrain_model())
        assert distrec.load(registry).recommend("user-1", k=11) == before
    assert run_night(shop).record["warm_starts"] == 1


def test_a_format_1_registry_is_refreshed_and_retrained(tmp_path):
    registry = shutil.copytree(Path(__file__).parents[1] / "stored/format-1/mabsrec", tmp_path / "registry")
    model = distrec.load(registry)
    users = model.users.get_user_ids(model.users.shards[0])
    sequences = model.load_sequences(users)
    events = pa.table(
        {
            "user_id": users.take(np.repeat(np.arange(len(users)), np.diff(sequences.offsets))),
            "item_id": model.item_ids.take(sequences.item_ids),
            "timestamp": sequences.timestamps // 10**9,
        }
    )
    top_item, *other_items = model.recommend(users[0].as_py(), k=4)["item_id"].to_pylist()
    items = pa.table({"item_id": model.item_ids, "in_stock": np.array(model.item_ids) != top_item})
    assert_promoted(distrec.retrain("mabsrec", events, items, registry, quiet=True))
    assert distrec.load(registry).recommend(users[0].as_py(), k=3)["item_id"].to_pylist() == other_items

    shift = events["timestamp"].to_numpy().max() - events["timestamp"].to_numpy().min() + 1
    new_events = events.set_column(0, "user_id", [[f"new-{user}" for user in events["user_id"].to_pylist()]])
    new_events = new_events.set_column(2, "timestamp", [events["timestamp"].to_numpy() + shift])
    result = distrec.retrain("pairs", pa.concat_tables([events.cast(new_events.schema), new_events]), items, registry)
    assert_promoted(result)
    assert "current" in result.record["gate"]


def test_a_skewed_newest_event_of_an_earlier_release_does_not_hide_new_events(tmp_path):
    shop = SimulatedShop(tmp_path)
    shop.add_days(15)
    record = run_night(shop, skew_seconds=365 * DAY_SECONDS).record
    del record["data"]["trailing_users"], record["data"]["last_day"], record["gate"]["lists"]
    record["data"]["newest"] += 365 * DAY
    (tmp_path / "registry/versions/v1/version.json").write_text(json.dumps(record))
    assert_promoted(run_night(shop))


def test_a_short_simulation_promotes_every_healthy_night_and_no_fault(tmp_path):
    outcomes = list(simulate_nights(tmp_path, night_count=20, seed=0, sort_column="timestamp"))
    assert {outcome.fault for outcome in outcomes} == {None, *FAULTS}
    assert not list(filter(is_wrong, outcomes))
