import json

import pyarrow.parquet as pq
import pytest

import distrec
from distrec.artifacts.registry import open_model
from distrec.core.errors import InputError
from distrec.runtime.local import LocalExecutor
from distrec.workflows import batch_inference
from tests.next_item.support import generate_interactions

ORDER = [("user_id", "ascending"), ("rank", "ascending")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return distrec.train(
        "pairs",
        *generate_interactions(),
        tmp_path_factory.mktemp("batch") / "run",
        data={"shard_rows": 1500},
        quiet=True,
    )


def write_recommendations(run, output_directory, overwrite=False, **options):
    return batch_inference.recommend_for_all_users(
        LocalExecutor("cpu"),
        open_model(run.path),
        str(output_directory),
        batch_inference.BatchRecommendOptions(**options),
        overwrite,
    )


def assert_all_users_written(output_directory, run, k):
    model, written = distrec.load(run), pq.read_table(output_directory)
    assert written.drop_columns("model_version").sort_by(ORDER) == model.recommend(k=k).sort_by(ORDER)
    assert set(written["model_version"].to_pylist()) == {model.version}
    marker = json.loads((output_directory / "_SUCCESS").read_text())
    assert (marker["users"], marker["rows"]) == (300, 300 * k)


def test_every_user_is_written_once_and_the_marker_last(run, tmp_path):
    (tmp_path / "lists-00099-0.parquet").write_text("left by a job that died")
    write_recommendations(run, tmp_path, k=3)
    assert_all_users_written(tmp_path, run, 3)
    assert max(file.stat().st_mtime_ns for file in tmp_path.iterdir()) == (tmp_path / "_SUCCESS").stat().st_mtime_ns


def test_finished_lists_and_other_files_are_safe(run, tmp_path):
    write_recommendations(run, tmp_path, k=3)
    with pytest.raises(InputError, match="finished lists"):
        write_recommendations(run, tmp_path)
    with pytest.raises(InputError, match="k=0"):
        write_recommendations(run, tmp_path, overwrite=True, k=0)
    assert_all_users_written(tmp_path, run, 3)
    (tmp_path / "part-0.parquet").write_text("someone's own")
    with pytest.raises(InputError, match=r"other files, such as part-0\.parquet"):
        write_recommendations(run, tmp_path, overwrite=True)


@pytest.mark.ray
def test_the_job(run, submit, tmp_path):
    assert "Wrote 600 rows for 300 users" in submit("jobs/recommend.py", run.path, "--out", tmp_path, "-k", 2)
    assert_all_users_written(tmp_path, run, 2)
