"""Surprise's BaselineOnly, SVD and SVD++, each tuned on a validation split. Prints their MSE as JSON.

The argument is an .npz file of `users`, `items`, `ratings` and `splits` (0 training, 1 validation, 2 test).
"""

import itertools
import json
import sys
import time

import numpy as np
from surprise import SVD, BaselineOnly, Dataset, Reader, SVDpp


def build_grid(**choices: list) -> list[dict]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def build_candidates(large: bool) -> dict[str, list]:
    """SVD++ takes time with the square of a user's ratings, so on a large log its grid is the likeliest corner."""
    penalties = [1, 3, 5, 10, 25, 60]
    svdpp_grid = build_grid(n_factors=[20], n_epochs=[20, 40], lr_all=[0.003, 0.007], reg_all=[0.02, 0.1, 0.3])
    if large:
        svdpp_grid = build_grid(n_factors=[20], n_epochs=[30], lr_all=[0.01], reg_all=[0.05, 0.1])
    svd_grid = build_grid(n_factors=[10, 100], n_epochs=[20, 50], lr_all=[0.005, 0.01], reg_all=[0.02, 0.1, 0.3])
    return {
        "BaselineOnly": [BaselineOnly(each, verbose=False) for each in build_grid(reg_u=penalties, reg_i=penalties)],
        "SVD": [SVD(**each, random_state=0) for each in svd_grid],
        "SVD++": [SVDpp(**each, cache_ratings=True, random_state=0) for each in svdpp_grid],
    }


def main() -> None:
    data = np.load(sys.argv[1])
    columns = [data[name] for name in ("users", "items", "ratings")]
    train, validation, test = (
        list(zip(*(column[data["splits"] == split].tolist() for column in columns), strict=True)) for split in range(3)
    )
    reader = Reader(rating_scale=(columns[2].min(), columns[2].max()))
    trainset = Dataset(reader).construct_trainset([(*row, None) for row in train])

    def compute_mse(model: object, rows: list) -> float:
        return float(np.mean([(each.est - each.r_ui) ** 2 for each in model.test(rows)]))

    results = {}
    for name, models in build_candidates(len(train) > 50_000).items():
        started = time.process_time()
        best = min((model.fit(trainset) for model in models), key=lambda model: compute_mse(model, validation))
        results[name] = {"mse": compute_mse(best, test), "seconds": time.process_time() - started}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
