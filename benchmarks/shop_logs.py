"""Accuracy on orders, sessions and next visits beside simple baselines, through the public interface only.

Each benchmark writes a training file, runs `distrec train` on it, and scores events that are not in that file.
With another release first on PYTHONPATH and `--no-request-time`, it measures that release.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from shop_baselines import ItemIndex, Rankings, compute_metrics, fit_ease, fit_item_knn

import distrec

RETAIL_TEST_START, RETAIL_VALIDATION_START = "2011-11-10", "2011-10-10"
RETAIL_COLUMNS = {"CustomerID": "user_id", "StockCode": "item_id", "InvoiceNo": "order_id", "InvoiceDate": "timestamp"}
EASE_TRIALS = [
    ("user_id", 100),
    ("user_id", 300),
    ("user_id", 1000),
    ("order_id", 30),
    ("order_id", 100),
    ("order_id", 300),
]
# The weight of an order, relative to the one after it.
DECAY_RATES = (0.95, 0.85, 0.7)
# The exponents of an item's recent popularity, by which a user's own purchases are multiplied.
TREND_POWERS = (0, 0.05, 0.15)


def print_metrics(task: str, method: str, metrics: dict[str, float]) -> None:
    values = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "requests")
    print(f"{task:16}{method:44}{values}  ({metrics['requests']:,} requests)", flush=True)


def sample_users(events: pd.DataFrame, column: str, fraction: float) -> pd.DataFrame:
    return events[pd.util.hash_pandas_object(events[column], index=False) % 1000 < 1000 * fraction]


class TrainedModel:
    """Runs `distrec train`, unless the output directory has a run already, and makes requests to the result."""

    def __init__(self, events_path: Path, options: argparse.Namespace, items_path: Path | None = None) -> None:
        run_directory = options.out / "run"
        if not run_directory.exists():
            command = [sys.executable, "-m", "distrec", "train", options.model, "--events", events_path]
            command += ["--out", run_directory, *(["--items", items_path] if items_path else [])]
            command += [f"--set={setting}" for setting in options.set]
            start = time.perf_counter()
            subprocess.run(command, cwd=options.out, check=True)
            usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            print(
                f"train: {time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, "
                f"{usage.ru_maxrss / 2**20:.2f} GB"
            )
        self.recommender = distrec.load(run_directory)

    def rank_for_users(self, user_ids: pd.Index, k: int, **options: Any) -> Rankings:
        table = self.recommender.recommend(list(user_ids), k=k, **options).to_pandas()
        return table.groupby("user_id")["item_id"].agg(list).reindex(user_ids).tolist()

    def rank_for_requests(self, requests: list[dict[str, Any]], k: int) -> Rankings:
        """One call of `recommend` for each mapping of its arguments. Prints the median CPU time of a call."""
        rankings, durations = [], []
        for request in requests:
            start = time.process_time()
            rankings.append(self.recommender.recommend(k=k, **request)["item_id"].to_pylist())
            durations.append(time.process_time() - start)
        print(f"request with {', '.join(requests[0])}: {1000 * np.median(durations):.2f} CPU ms")
        return rankings


class OrderBenchmark:
    """Each known user's first order in `future`: all of it, its never-bought items, and half of it given the rest."""

    def __init__(self, history: pd.DataFrame, future: pd.DataFrame) -> None:
        self.history = history.drop_duplicates(["order_id", "item_id"]).sort_values("timestamp", kind="stable")
        future = future[future["user_id"].isin(history["user_id"])].sort_values("timestamp", kind="stable")
        future = future[future["order_id"] == future.groupby("user_id")["order_id"].transform("first")]
        orders = future.groupby("user_id")["item_id"].agg(set)
        purchased = history.groupby("user_id")["item_id"].agg(set)[orders.index]
        self.user_ids, self.request_times = orders.index, future.groupby("user_id")["timestamp"].first()
        random = np.random.default_rng(0)
        shuffled = {
            user: random.permutation(sorted(items)).tolist() for user, items in orders.items() if len(items) > 1
        }
        self.carts = {user: items[: len(items) // 2] for user, items in shuffled.items()}
        self.labels = {
            "next order": orders.tolist(),
            "never bought": [items - seen for items, seen in zip(orders, purchased, strict=True)],
            "cart": [set(items[len(items) // 2 :]) for items in shuffled.values()],
        }

    def score(self, task: str, rankings: Rankings) -> dict[str, float]:
        return compute_metrics(rankings, self.labels[task], 10)

    def score_baselines(self, ease_trials: list[tuple[str, int]]) -> Iterator[tuple[str, str, str, dict[str, float]]]:
        """Yields the task, the baseline, its hyperparameters and its metrics."""
        history, index = self.history, ItemIndex(self.history)
        order_numbers = (~history.duplicated("order_id")).groupby(history["user_id"]).cumsum()
        ages = order_numbers.groupby(history["user_id"]).transform("max") - order_numbers
        profiles = {rate: index.build_matrix(history, "user_id", self.user_ids, rate**ages) for rate in DECAY_RATES}
        cart_lines = pd.Series(self.carts, name="item_id").rename_axis("user_id").explode().reset_index()
        carts = index.build_matrix(cart_lines, "user_id")
        inputs = [("cart", "", carts)] + [
            (task, f"decay {rate}", profile.sqrt())
            for task in ("next order", "never bought")
            for rate, profile in profiles.items()
        ]
        for task, setting, queries in inputs:
            if task == "next order":
                for power in TREND_POWERS:
                    weights = sparse.diags_array((index.trend + 1) ** power).tocsr()
                    rankings = index.rank_items(queries, weights, 10, False)
                    yield task, "own purchases", f"{setting}, trend ** {power}", self.score(task, rankings)
            yield (
                task,
                "popular",
                "",
                self.score(task, index.rank_items(queries, np.zeros((1, 1)), 10, task != "next order")),
            )
        for key, penalty in ease_trials:
            weights = fit_ease(index.build_matrix(history, key), penalty)
            for task, setting, queries in inputs:
                rankings = index.rank_items(queries, weights, 10, task != "next order")
                yield task, "EASE", f"by {key}, {penalty} {setting}", self.score(task, rankings)

    def print_tuned_baselines(self, validation: OrderBenchmark) -> None:
        """Print each baseline with the hyperparameters that have the best NDCG@10 on `validation`."""
        trials = sorted(validation.score_baselines(EASE_TRIALS), key=lambda trial: trial[3]["ndcg@10"])
        best_settings = {(task, name): setting for task, name, setting, _ in trials}
        selected = [
            trial
            for trial in EASE_TRIALS
            if any("by {}, {} ".format(*trial) in each for each in best_settings.values())
        ]
        results = {(task, name, setting): metrics for task, name, setting, metrics in self.score_baselines(selected)}
        for (task, name), setting in sorted(best_settings.items()):
            print_metrics(task, f"{name} {setting}", results[task, name, setting])

    def print_model(self, model: TrainedModel, use_request_time: bool) -> None:
        for task, options in (("next order", {}), ("never bought", {"exclude_seen": True})):
            print_metrics(task, "distrec", self.score(task, model.rank_for_users(self.user_ids, 10, **options)))
        if use_request_time:
            requests = [{"users": user, "at": at} for user, at in self.request_times.items()]
            rankings = model.rank_for_requests(requests, 10)
            print_metrics("next order", "distrec at the order's time", self.score("next order", rankings))
        carts = list(self.carts.items())[:2000]
        anonymous = model.rank_for_requests([{"history": cart} for _, cart in carts], 10)
        personal = model.rank_for_requests([{"users": user, "history": cart} for user, cart in carts], 10)
        for method, rankings in (("distrec", anonymous), ("distrec with the user", personal)):
            print_metrics("cart", method, compute_metrics(rankings, self.labels["cart"][: len(carts)], 10))
        reversed_carts = model.rank_for_requests([{"history": cart[::-1]} for _, cart in carts[:100]], 10)
        equal_count = sum(first == second for first, second in zip(anonymous, reversed_carts, strict=False))
        print(f"{equal_count} of {len(reversed_carts)} reversed carts give the same list")


def run_retail(options: argparse.Namespace) -> None:
    raw = pd.read_csv(options.data / "online-retail/invoices.csv.bz2", dtype=str)
    raw = sample_users(raw, "CustomerID", options.fraction)
    events_path = options.out / "invoices.csv"
    raw[raw["InvoiceDate"] < RETAIL_TEST_START].to_csv(events_path, index=False)
    lines = raw[raw["CustomerID"].notna() & (raw["Quantity"].astype(int) > 0)].rename(columns=RETAIL_COLUMNS)
    lines["user_id"] = lines["user_id"].str.removesuffix(".0")

    def split_at(events: pd.DataFrame, start: str) -> OrderBenchmark:
        return OrderBenchmark(events[events["timestamp"] < start], events[events["timestamp"] >= start])

    test = split_at(lines, RETAIL_TEST_START)
    if options.only != "model":
        test.print_tuned_baselines(split_at(test.history, RETAIL_VALIDATION_START))
    if options.only != "baselines":
        test.print_model(TrainedModel(events_path, options), options.request_time)


def run_tafeng(options: argparse.Namespace) -> None:
    def read_baskets(name: str) -> pd.DataFrame:
        return sample_users(pd.read_parquet(options.data / f"ta-feng/{name}.parquet"), "user_id", options.fraction)

    def add_order_ids(events: pd.DataFrame) -> pd.DataFrame:
        events = events.astype({"user_id": str, "item_id": str})
        return events.assign(order_id=events.groupby(["user_id", "timestamp"]).ngroup())

    events_path = options.out / "history.parquet"
    read_baskets("history").to_parquet(events_path, index=False)
    history = add_order_ids(read_baskets("history"))
    test = OrderBenchmark(history, add_order_ids(read_baskets("future")))
    if options.only != "model":
        is_last = history["timestamp"] == history.groupby("user_id")["timestamp"].transform("max")
        test.print_tuned_baselines(OrderBenchmark(history[~is_last], history[is_last]))
    if options.only != "baselines":
        test.print_model(TrainedModel(events_path, options), use_request_time=False)


def run_diginetica(options: argparse.Namespace) -> None:
    train, test = (
        pd.read_parquet(options.data / f"diginetica/{name}.parquet").astype({"item_id": str})
        for name in ("train", "test")
    )
    train, random = sample_users(train, "session_id", options.fraction), np.random.default_rng(0)
    # Drawn without --purchases too, so that both variants score the same targets.
    is_purchase = random.random(len(test)) < (options.purchases or 0.01)
    fields = ["item_id"]
    if options.purchases:
        fields.append("event_type")
        test["event_type"] = np.where(is_purchase, "purchase", "view")
        train = train.assign(event_type=np.where(random.random(len(train)) < options.purchases, "purchase", "view"))
    events_path = options.out / "train.parquet"
    train.to_parquet(events_path, index=False)
    positions, entries = test.groupby("session_id").cumcount().to_numpy(), test[fields].to_dict("records")
    clicks = random.permutation(np.flatnonzero((positions > 0) & ~is_purchase))[: options.requests]
    tasks = {"next click": clicks, "purchase": np.flatnonzero((positions > 0) & is_purchase)}
    model = TrainedModel(events_path, options) if options.only != "baselines" else None
    index = ItemIndex(train)
    similarities = fit_item_knn(index.build_matrix(train, "session_id"))
    for task, targets in tasks.items():
        prefixes = [entries[target - positions[target] : target] for target in targets]
        labels = [{entries[target]["item_id"]} for target in targets]
        if options.only != "model":
            rows = [
                (row, entry["item_id"], age)
                for row, prefix in enumerate(prefixes)
                for age, entry in enumerate(prefix[::-1])
            ]
            tokens = pd.DataFrame(rows, columns=["request", "item_id", "age"])
            for name, rate, weights in (("recent", 0.5, None), ("item kNN", 0.7, similarities)):
                queries = index.build_matrix(tokens, "request", weights=rate ** tokens["age"])
                print_metrics(task, name, compute_metrics(index.rank_items(queries, weights, 20, False), labels, 20))
        if model:
            rankings = model.rank_for_requests([{"history": prefix} for prefix in prefixes], 20)
            print_metrics(task, "distrec", compute_metrics(rankings, labels, 20))


def run_beauty(options: argparse.Namespace) -> None:
    events = sample_users(pd.read_parquet(options.data / "beauty/events.parquet"), "user_id", options.fraction)
    events = events.sort_values("timestamp", kind="stable")
    is_last = events.groupby("user_id").cumcount(ascending=False) == 0
    history, targets = events[~is_last], events[is_last].set_index("user_id").sample(frac=1, random_state=0)
    events_path = options.out / "events.parquet"
    history.to_parquet(events_path, index=False)
    later = targets[targets["timestamp"] > history.groupby("user_id")["timestamp"].max()[targets.index]]

    def print_rankings(task: str, method: str, rows: pd.DataFrame, rankings: Rankings) -> None:
        print_metrics(task, method, compute_metrics(rankings, [{item} for item in rows["item_id"]], 10))

    if options.only != "model":
        index = ItemIndex(history)
        ages = history.groupby("user_id").cumcount(ascending=False)
        queries = index.build_matrix(history, "user_id", later.index, 0.7**ages)
        similarities = fit_item_knn(index.build_matrix(history, "user_id"))
        for name, weights in (("popular", np.zeros((1, 1))), ("item kNN", similarities)):
            print_rankings("later day", name, later, index.rank_items(queries, weights, 10, True))
    if options.only == "baselines":
        return
    model = TrainedModel(events_path, options, options.data / "beauty/items.parquet")
    print_rankings("later day", "distrec as a next visit", later, model.rank_for_users(later.index, 10))
    if options.request_time:
        sample = later[: options.requests]
        requests = [{"users": user, "at": at} for user, at in sample["timestamp"].items()]
        print_rankings("later day", "distrec at the target's time", sample, model.rank_for_requests(requests, 10))
    sample, item_lists = targets[: options.requests], history.groupby("user_id")["item_id"].agg(list)
    rankings = model.rank_for_requests([{"history": items} for items in item_lists[sample.index]], 10)
    print_rankings("all targets", "distrec from item ids alone", sample, rankings)


BENCHMARKS = {"retail": run_retail, "tafeng": run_tafeng, "diginetica": run_diginetica, "beauty": run_beauty}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="the directory of public data sets")
    parser.add_argument("--model", default="mabsrec")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to `distrec train`")
    parser.add_argument("--out", type=Path, help="keeps the run, and scores it again instead of training")
    parser.add_argument("--only", choices=("model", "baselines"))
    parser.add_argument("--fraction", type=float, default=1.0, help="the fraction of the users to use")
    parser.add_argument("--requests", type=int, help="the maximum number of single requests per task")
    parser.add_argument("--purchases", type=float, default=0.0, help="the fraction of clicks relabeled as purchases")
    parser.add_argument("--request-time", action=argparse.BooleanOptionalAction, default=True, help="also pass `at`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        options.out = (options.out or Path(directory)).resolve()
        options.out.mkdir(parents=True, exist_ok=True)
        BENCHMARKS[options.benchmark](options)


if __name__ == "__main__":
    main()
