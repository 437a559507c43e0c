"""What the next-item peers share: distrec's split, and a line of JSON for each epoch."""

import itertools
import json
import time
from collections.abc import Callable

import numpy as np
import pandas as pd


def read_ordered_events(path: str) -> pd.DataFrame:
    """The peers order by time alone, so `position` stands in for it to keep ties in file order."""
    events = pd.read_parquet(path).sort_values("timestamp", kind="stable")
    # 0 is the test target, and 1 the validation target.
    return events.assign(position=np.arange(len(events)), from_end=events.groupby("user_id").cumcount(ascending=False))


def report_epochs(train: Callable[[int], object], validate: Callable[[], float]) -> None:
    """Goes on until the process is ended."""
    for epoch in itertools.count(1):
        started = time.perf_counter()
        train(epoch)
        trained = time.perf_counter()
        line = {"epoch": epoch, "ndcg@10": validate(), "training": trained - started}
        print(json.dumps(line | {"validating": time.perf_counter() - trained}), flush=True)
