"""SCTD's accuracy over five folds with default settings, beside Surprise and TF-IDF ridge, and on corrupted data.

--data is a directory with reviews/ (Amazon's 5-core Musical Instruments 2014 and Gift Cards 2018), ml-latest-small/
and coat/ (train.csv with its propensities, and test.csv).
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from environments import BENCHMARKS_DIRECTORY, get_peer_python

import distrec
from distrec.config.resolve import parse_assignments, resolve_config
from distrec.data import ids
from distrec.data.schema.columns import ITEM, RATING, TEXT, TIME, USER
from distrec.data.simulate import TRUE_PROPENSITY, RatingSimulator, SimulationConfig
from distrec.data.splits import TEST, TRAIN
from distrec.data.writing import write_tables
from distrec.tasks.rating.sentiment.reviews import assign_folds
from distrec.tasks.rating.splitting import FOLD_COUNT
from distrec.tasks.rating.task import RatingTask
from distrec.workflows import train as run

INSTRUMENTS = "reviews/reviews_Musical_Instruments_5.json.gz"
LOGS = {
    "Musical Instruments": INSTRUMENTS,
    "Gift Cards": "reviews/Gift_Cards_5.json.gz",
    "ml-latest-small": "ml-latest-small/ratings.csv",
}
NO_TEXT = {"sentiment.use": False}


class RatingBenchmark:
    def __init__(self, data: Path, work: Path, settings: dict[str, str]) -> None:
        self.data_directory, self.work_directory, self.settings = data, work, settings

    def train_model(
        self, model: str, events: Any, fold: int, settings: dict | None = None, items: Any = None
    ) -> run.RunResult:
        run_settings = {"refit": False, "overwrite": True, "split.fold": fold} | self.settings | (settings or {})
        return distrec.train(model, events, items, self.work_directory / "run", set=run_settings, quiet=True)

    def read_split_rows(self, events: Path, fold: int) -> tuple[pa.Table, np.ndarray]:
        """The deduplicated rows, and the split that distrec assigns to each."""
        config = resolve_config("mf", None, {"split.fold": fold})
        with run.open_run_context(config, run.RunInputs(events), str(self.work_directory / "run"), None) as context:
            data = RatingTask().prepare_data(context).dataset
        shards = {shard_index: data.read_shard(shard_index).rows for shard_index in data.shards}
        table = pa.concat_tables(
            data.events.read_shard(shard_index).take(rows.event_rows) for shard_index, rows in shards.items()
        )
        return table.drop_columns(["file", "row"]), np.concatenate([rows.splits for rows in shards.values()])

    def run_peer(self, name: str, table: pa.Table, splits: np.ndarray) -> dict[str, Any]:
        """Surprise is slow and its results are fixed by its input, so they are kept in the work directory."""
        script = BENCHMARKS_DIRECTORY / "peers" / f"surprise_{name}.py"
        users, items = (ids.hash_ids(table[name]) for name in (USER, ITEM))
        digest = hashlib.sha256(users.tobytes() + items.tobytes() + splits.tobytes() + script.read_bytes())
        result = self.work_directory / f"surprise-{digest.hexdigest()[:16]}.json"
        if not result.exists():
            np.savez(
                self.work_directory / "fold.npz",
                users=users,
                items=items,
                ratings=table[RATING].to_numpy(),
                splits=splits,
            )
            result.write_bytes(
                subprocess.check_output([get_peer_python("surprise"), script, self.work_directory / "fold.npz"])
            )
        return json.loads(result.read_text())


def average_over_folds(title: str, measure_fold: Callable[[int], dict[str, float]]) -> dict[str, float]:
    folds = [measure_fold(fold) for fold in range(FOLD_COUNT)]
    means = {name: float(np.mean([fold[name] for fold in folds])) for name in folds[0]}
    print(f"\n{title}")
    for name, mean in means.items():
        print(f"  {name:42}{mean:9.4f}   ({', '.join(f'{fold[name]:.4f}' for fold in folds)})", flush=True)
    return means


def measure_accuracy(benchmark: RatingBenchmark) -> None:
    for title, path in LOGS.items():

        def measure_fold(fold: int, events: Path = benchmark.data_directory / path) -> dict[str, float]:
            peer = benchmark.run_peer("tuned", *benchmark.read_split_rows(events, fold))
            results = {f"Surprise {name}": found["mse"] for name, found in peer.items()}
            for model in ("avg", "bias", "mf", "tmf", "ttf", "tmf-dancer", "sctd"):
                started = time.process_time()
                results[model] = benchmark.train_model(model, events, fold).metrics["test"]["mse"]
            seconds = {"CPU seconds, sctd": time.process_time() - started}
            return results | seconds | {"CPU seconds, tuning Surprise": sum(each["seconds"] for each in peer.values())}

        means = average_over_folds(f"{title}: test MSE", measure_fold)
        best = min(value for name, value in means.items() if name.startswith("Surprise"))
        print(f"  sctd is {1 - means['sctd'] / best:.1%} below Surprise's best")


def measure_corruption(benchmark: RatingBenchmark) -> None:
    def measure_fold(fold: int) -> dict[str, float]:
        table, splits = benchmark.read_split_rows(benchmark.data_directory / INSTRUMENTS, fold)
        random, ratings, training = np.random.default_rng(fold), table[RATING].to_numpy(), splits == TRAIN
        users = table[USER].combine_chunks().dictionary_encode()
        is_dishonest = (random.permutation(len(users.dictionary)) < len(users.dictionary) / 10)[users.indices]
        blanked = pa.array(ratings, mask=training & (random.random(len(table)) < 0.7))
        order = np.arange(len(table))
        order[training] = random.permutation(order[training])

        def compute_mse(
            column: str, values: Any, scored: np.ndarray | bool = True, settings: dict | None = None
        ) -> float:
            events = table.set_column(table.column_names.index(column), column, [values])
            pairs = table.filter((splits == TEST) & scored).select([USER, ITEM, TIME, RATING])
            predicted = distrec.load(benchmark.train_model("sctd", events, fold, settings)).predict(pairs)
            return float(np.mean((predicted["prediction"].to_numpy() - predicted[RATING].to_numpy()) ** 2))

        return {
            "clean, no text": compute_mse(RATING, ratings, settings=NO_TEXT),
            "blanked, no text": compute_mse(RATING, blanked, settings=NO_TEXT),
            "blanked": compute_mse(RATING, blanked),
            "honest users: clean, no text": compute_mse(RATING, ratings, ~is_dishonest, NO_TEXT),
            "honest users: dishonest, no text": compute_mse(
                RATING, np.where(is_dishonest, 6 - ratings, ratings), ~is_dishonest, NO_TEXT
            ),
            "honest users: dishonest": compute_mse(RATING, np.where(is_dishonest, 6 - ratings, ratings), ~is_dishonest),
            "texts shuffled": compute_mse(TEXT, table[TEXT].combine_chunks().take(order)),
        }

    means = average_over_folds("Musical Instruments, corrupted: test MSE", measure_fold)
    for scored, name in (("", "blanked"), ("honest users: ", "dishonest")):
        without = means[f"{scored}{name}, no text"]
        recovered = (without - means[scored + name]) / (without - means[f"{scored}clean, no text"])
        print(f"  {name}: the text recovers {recovered:.0%} of the cost")
    print(f"  shuffled texts against none: {means['texts shuffled'] / means['clean, no text'] - 1:+.2%}")


def measure_coat(benchmark: RatingBenchmark) -> None:
    events, test = (
        benchmark.data_directory / "coat" / "train.csv",
        {"split.test_file": benchmark.data_directory / "coat" / "test.csv"},
    )
    runs = {"sctd": {}, "sctd, no weights": {"propensity.kind": "none"}, "sctd, preset=paper": {"preset": "paper"}}
    runs |= {"mf": {}, "mf-staticips": {}}

    def measure_fold(fold: int) -> dict[str, float]:
        trained = {
            name: benchmark.train_model(name.partition(",")[0], events, fold, test | each)
            for name, each in runs.items()
        }
        return {name: each.metrics["test"]["mse"] for name, each in trained.items()}

    average_over_folds("Coat: MSE on the random test, with the supplied propensities", measure_fold)


def measure_drift(benchmark: RatingBenchmark) -> None:
    """Each fold is of another simulated log."""
    true = {"columns.propensity": TRUE_PROPENSITY}
    kinds = [{"propensity.kind": kind} for kind in ("none", "static", "dynamic")]
    families = {
        base: [(base, {}), (f"{base}-staticips", {}), (f"{base}-dancer", {}), (f"{base}-dancer", true)]
        for base in ("mf", "tmf")
    } | {"sctd": [("sctd", each | {"propensity.measure": "unbiased"}) for each in (*kinds, true)]}
    for family, runs in families.items():

        def measure_fold(fold: int, runs: list = runs) -> dict[str, float]:
            simulator, truth = (
                RatingSimulator(SimulationConfig(text=False, seed=fold)),
                benchmark.work_directory / "truth.parquet",
            )
            write_tables(truth, simulator.generate_ground_truth())
            events, test = pa.concat_tables(simulator.generate_events()), {"split.test_file": truth}
            trained = [
                benchmark.train_model(model, events, fold, test | each, simulator.generate_items())
                for model, each in runs
            ]
            names = ("no weights", "static", "dynamic", "true propensities")
            return {name: each.metrics["test"]["mse"] for name, each in zip(names, trained, strict=True)}

        none, _, dynamic, best = average_over_folds(
            f"Simulated drift, {family}: MSE against the truth", measure_fold
        ).values()
        closed = f"{(none - dynamic) / (none - best):.0%}" if none > 1.01 * best else "nothing, as it is under 1%"
        print(f"  of the gap between none and the true propensities, dynamic weights close {closed}")


def measure_sentiment_model(benchmark: RatingBenchmark) -> None:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge

    def measure_fold(fold: int) -> dict[str, float]:
        table, splits = benchmark.read_split_rows(benchmark.data_directory / INSTRUMENTS, fold)
        table = table.filter(splits == TRAIN).filter(pc.field(TEXT).is_valid())
        ratings, folds = table[RATING].to_numpy(), assign_folds(ids.hash_ids(table[USER]), FOLD_COUNT)
        features = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit_transform(
            table[TEXT].to_pylist()
        )
        results = {"the mean": float(ratings.var())}
        for alpha in (0.25, 0.5, 1, 2):
            scores = np.empty(len(ratings))
            for held_out in (folds == each for each in range(FOLD_COUNT)):
                scores[held_out] = Ridge(alpha).fit(features[~held_out], ratings[~held_out]).predict(features[held_out])
            results[f"TF-IDF ridge, alpha {alpha}"] = float(np.mean((scores.clip(1, 5) - ratings) ** 2))
        metrics = benchmark.train_model("sctd", benchmark.data_directory / INSTRUMENTS, fold).metrics
        return results | {"SCS": metrics["sentiment"]["mse"]}

    average_over_folds("Musical Instruments: out-of-fold MSE of text to stars", measure_fold)


def measure_speed(benchmark: RatingBenchmark) -> None:
    """Surprise is timed from arrays that are split already, and distrec from process start with nothing prepared."""
    if not (events := benchmark.work_directory / "large.parquet").exists():
        write_tables(
            events,
            RatingSimulator(
                SimulationConfig(user_count=70_000, item_count=10_000, rating_count=10_000_000, text=False)
            ).generate_events(),
        )
    peer = benchmark.run_peer("svd", *benchmark.read_split_rows(events, 0))
    print(
        f"\n10 million simulated ratings\n  Surprise SVD: validation RMSE {peer['rmse']:.4f}, {peer['seconds']:.0f} s"
    )
    with tempfile.TemporaryDirectory() as directory:
        started = time.time()
        command = [sys.executable, "-m", "distrec", "train", "sctd", "--events", events, "--set=refit=false"]
        subprocess.run([*command, "--out", f"{directory}/run"], check=True)
        total_seconds, metrics = time.time() - started, json.loads(Path(directory, "run/metrics.json").read_text())
    reached = [each["time"] - started for each in metrics["training"]["history"] if each["rmse"] <= peer["rmse"]]
    seconds = min(reached, default=float("inf"))
    print(f"  sctd reaches it in {seconds:.0f} s, {seconds / peer['seconds']:.2f} of the time")
    print(f"  sctd ends at {metrics['validation']['rmse']:.4f}; without refit, the command takes {total_seconds:.0f} s")


def main() -> None:
    benchmarks = {
        each.__name__.removeprefix("measure_"): each
        for each in (
            measure_accuracy,
            measure_corruption,
            measure_coat,
            measure_drift,
            measure_sentiment_model,
            measure_speed,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--work", type=Path, help="keeps prepared data and Surprise's results for another run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run of distrec")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = RatingBenchmark(
            options.data.resolve(), (options.work or Path(scratch)).resolve(), parse_assignments(options.set)
        )
        benchmark.work_directory.mkdir(parents=True, exist_ok=True)
        for name in options.only:
            benchmarks[name](benchmark)


if __name__ == "__main__":
    main()
