"""Surprise's SVD with its defaults, on an .npz file as `surprise_tuned.py` takes. Prints its RMSE and seconds."""

import json
import sys
import time

import numpy as np
from surprise import SVD, Dataset, Reader

started = time.perf_counter()
data = dict(np.load(sys.argv[1]))
train, validation = (
    zip(*(data[name][data["splits"] == split].tolist() for name in ("users", "items", "ratings")), strict=True)
    for split in range(2)
)
reader = Reader(rating_scale=(data["ratings"].min(), data["ratings"].max()))
model = SVD(random_state=0).fit(Dataset(reader).construct_trainset([(*row, None) for row in train]))
seconds = time.perf_counter() - started
rmse = np.mean([(model.predict(user, item).est - rating) ** 2 for user, item, rating in validation]) ** 0.5
print(json.dumps({"rmse": rmse, "seconds": seconds}))
