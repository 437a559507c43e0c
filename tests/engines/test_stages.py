"""Both executors prepare the same data, however the input is partitioned."""

import os

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data

from distrec.core.errors import InputError
from tests.conftest import start_ray_executor
from tests.next_item.support import (
    assert_same_arrays,
    generate_interactions,
    generate_orders,
    prepare_test_data,
    read_statistics,
    read_stored_sequences,
)
from tests.polling import wait_until

pytestmark = pytest.mark.ray


def generate_tied_events():
    """Whole days, so that many times tie; some repeated rows; and one user with more rows than a block or a shard."""
    events, items = generate_interactions(150)
    random = np.random.default_rng(0)
    long = {
        "user_id": ["long"] * 190,
        "item_id": items["item_id"].take(random.permutation(len(items))[:190]),
        "timestamp": np.full(190, events["timestamp"][0].as_py()),
    }
    events = pa.concat_tables([events, pa.table(long), events[:20]])
    events = events.set_column(2, "timestamp", [events["timestamp"].to_numpy() // 864_000 * 864_000])
    return events.take(random.permutation(len(events))), items


def test_both_executors_prepare_the_same_data_however_it_is_partitioned(ray_executor, tmp_path, monkeypatch):
    settings = {"events.orders": False, "split.by": "user"}
    events, items = generate_tied_events()
    pq.write_table(events, tmp_path / "one.parquet")
    (tmp_path / "many").mkdir()
    for index, (start, end) in enumerate([(0, 1), (1, 700), (700, 730), (730, len(events))]):
        pq.write_table(events[start:end], tmp_path / "many" / f"part-{index}.parquet", row_group_size=100)
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 4096)

    unsharded = prepare_test_data(str(tmp_path / "one.parquet"), items, tmp_path / "a", **settings)
    assert unsharded.summary.duplicate_count >= 20
    assert len(read_stored_sequences(unsharded)["long"][0]) == 190
    sharded = [
        prepare_test_data(
            str(tmp_path / "many"), items, tmp_path / name, executor, **settings | {"data.shard_rows": 500}
        )
        for name, executor in (("local", None), ("ray", ray_executor))
    ]
    for other in sharded:
        assert len(other.dataset.shard_ids) == 4
        assert read_stored_sequences(other) == read_stored_sequences(unsharded)
        assert other.catalog == unsharded.catalog
        assert other.dataset.target_counts == unsharded.dataset.target_counts
        assert_same_arrays(read_statistics(other).to_arrays(), read_statistics(unsharded).to_arrays())
    for shard in sharded[0].dataset.shard_ids:
        assert_same_arrays(*(each.dataset.read_users(shard) for each in sharded))


def test_both_executors_prepare_the_same_orders(ray_executor, tmp_path):
    events = generate_orders(40).assign(quantity=lambda frame: np.where(frame.index % 50, 2, -2))
    unsharded = prepare_test_data(events, None, tmp_path / "local", **{"split.by": "user"})
    sharded = prepare_test_data(
        events.sample(frac=1, random_state=0),
        None,
        tmp_path / "ray",
        ray_executor,
        **{"data.shard_rows": 700, "split.by": "user"},
    )
    assert sharded.dataset.profile == unsharded.dataset.profile
    assert read_stored_sequences(sharded) == read_stored_sequences(unsharded)


def raise_input_error(task):
    raise InputError(f"row {task} is bad")


@pytest.mark.parametrize("task_count", [1, 2])
def test_a_task_s_error_reaches_the_driver_as_it_was_raised(ray_executor, task_count):
    with pytest.raises(InputError, match=r"^row 3 is bad$"):
        ray_executor.map_tasks(raise_input_error, [3] * task_count)


def test_a_worker_s_error_reaches_the_driver_and_ends_the_worker_group(ray_executor):
    [pid] = ray_executor.run_training(gather_pids)
    with pytest.raises(InputError, match=r"^row .* is bad$"):
        ray_executor.run_training(raise_input_error)
    wait_until(lambda: not psutil.pid_exists(pid))


def gather_pids(distributed):
    return distributed.all_gather_object(os.getpid())


def load_doubler(device):
    assert device.type == "cpu"
    return lambda task: (2 * task, os.getpid())


def test_a_model_maps_in_order_without_a_worker_group(ray_executor):
    ray_executor.session.stop_worker_group()
    assert ray_executor.map_with_model(load_doubler, [4])[0][0] == 8
    assert [value for value, _ in ray_executor.map_with_model(load_doubler, [1, 2, 3])] == [2, 4, 6]


def wait_until_all_cpus_are_reserved(_distributed):
    wait_until(lambda: not ray.available_resources().get("CPU"))


def test_executors_of_one_session_share_their_workers_which_hold_cpus_only_while_busy(ray_cluster):
    with start_ray_executor(workers=2) as executor:
        first, second = executor.run_training(gather_pids)
    with start_ray_executor(workers=2) as executor:
        assert executor.map_tasks(abs, [-1]) == [1]
        assert executor.map_with_model(load_doubler, [1, 2, 3]) == [(2, first), (4, second), (6, first)]
        assert executor.run_training(gather_pids) == [first, second]
        executor.run_training(wait_until_all_cpus_are_reserved)
