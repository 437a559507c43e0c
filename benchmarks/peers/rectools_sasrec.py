"""Train RecTools' SASRec with its quickest loss. Runs in RecTools' own environment."""

import argparse
import json
import time
import warnings

import numpy as np
import pandas as pd
import protocol
from pytorch_lightning import Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def split_events(path: str) -> tuple[Dataset, pd.DataFrame]:
    events = protocol.read_ordered_events(path)
    events = events.assign(datetime=pd.to_datetime(events["position"], unit="s"), weight=1.0)
    columns = ["user_id", "item_id", "weight", "datetime"]
    return Dataset.construct(events[events["from_end"] > 1][columns]), events[events["from_end"] == 1]


def compute_ndcg_at_10(model: SASRecModel, train: Dataset, targets: pd.DataFrame) -> float:
    recommendations = model.recommend(
        targets["user_id"].to_numpy(), train, k=10, filter_viewed=True, on_unsupported_targets="ignore"
    )
    ranks = recommendations.merge(targets, on=["user_id", "item_id"])["rank"]
    return float((1 / np.log2(ranks + 1)).sum() / len(targets))


def measure_recommend_seconds(model: SASRecModel, train: Dataset) -> dict[str, float]:
    def measure_median(requests: list[np.ndarray]) -> float:
        times = []
        for users in requests:
            started = time.perf_counter()
            model.recommend(users, train, k=10, filter_viewed=True)
            times.append(time.perf_counter() - started)
        return float(np.median(times))

    users = train.user_id_map.external_ids
    return {"one": measure_median(np.split(users[:50], 50)), "all": measure_median([users] * 3)}


def build_quiet_trainer() -> Trainer:
    return Trainer(
        devices=1,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events")
    parser.add_argument("--loss", default="sampled_softmax")
    parser.add_argument("--negatives", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-recommending", action="store_true", help="after one epoch, print only that")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    seed_everything(args.seed, verbose=False)

    train, targets = split_events(args.events)
    model = SASRecModel(
        n_blocks=2,
        n_heads=1,
        n_factors=64,
        dropout_rate=0.4,
        session_max_len=50,
        loss=args.loss,
        n_negatives=args.negatives,
        get_trainer_func=build_quiet_trainer,
    )
    if args.time_recommending:
        print(json.dumps(measure_recommend_seconds(model.fit_partial(train, min_epochs=1, max_epochs=1), train)))
    else:
        protocol.report_epochs(
            lambda _: model.fit_partial(train, 1, 1), lambda: compute_ndcg_at_10(model, train, targets)
        )


if __name__ == "__main__":
    main()
