"""Train RecBole's SASRec, with its own defaults but a batch of 256. Runs in RecBole's own environment."""

import os
import sys
import tempfile
import warnings

import numpy as np
import protocol
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender.sasrec import SASRec
from recbole.trainer import Trainer
from recbole.utils import init_seed

SETTINGS = {
    "data_path": ".",
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    "train_neg_sample_args": None,
    # At its default of 2,048 it needs several times as many epochs.
    "train_batch_size": 256,
    "eval_batch_size": 1024,
}


def main() -> None:
    warnings.simplefilter("ignore")
    events = protocol.read_ordered_events(sys.argv.pop())
    os.chdir(tempfile.mkdtemp())
    os.mkdir("log")
    header = ["user_id:token", "item_id:token", "timestamp:float"]
    events[["user_id", "item_id", "position"]].to_csv("log/log.inter", sep="\t", header=header, index=False)
    config = Config("SASRec", "log", config_dict=SETTINGS)
    init_seed(0, reproducibility=False)
    dataset = create_dataset(config)
    seen = events[events["from_end"] > 1]
    users, items = (dataset.token2id(name, seen[name].tolist()) for name in ("user_id", "item_id"))
    seen_UV = torch.zeros(dataset.user_num, dataset.item_num, dtype=torch.bool)
    seen_UV[users, items] = seen_UV[:, 0] = True
    train, validation, _ = data_preparation(config, dataset)
    model = SASRec(config, train.dataset).to(config["device"])
    trainer = Trainer(config, model)

    @torch.no_grad()
    def compute_ndcg_at_10() -> float:
        """RecBole's own would leave seen items in the lists, which lowers it."""
        model.eval()
        ranks = []
        for batch, _, _, targets in validation:
            scores = model.full_sort_predict(batch.to(config["device"])).cpu()
            target_scores = scores.gather(1, targets[:, None])
            ranks.append(
                (scores.masked_fill_(seen_UV[batch["user_id"]], -torch.inf) > target_scores).sum(1).numpy() + 1
            )
        return float(np.mean([1 / np.log2(rank + 1) * (rank <= 10) for rank in np.concatenate(ranks)]))

    protocol.report_epochs(lambda epoch: trainer._train_epoch(train, epoch), compute_ndcg_at_10)


if __name__ == "__main__":
    main()
