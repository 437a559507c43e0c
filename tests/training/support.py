"""A trainer and its batches, for tests of single steps."""

from itertools import islice

import torch

from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item.encoder_training import EncoderTraining
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from tests.next_item.support import build_untrained_model

CPU = torch.device("cpu")
# A model and its settings, for each kind of step.
STEP_CASES = {
    "dense": ("mabsrec", {"network.samples": 32}),
    "full softmax": ("mabsrec", {"network.heads": 2}),
    "row-sparse": ("mabsrec", {"network.samples": 32, "network.sparse": True}),
    "bidirectional": ("mabsrec", {"graph.kind": "none", "network.causal": False}),
    "sasrec": ("sasrec", {"network.samples": 32}),
    "gru4rec": ("gru4rec", {"network.window": 8}),
    "caser": ("caser", {"network.samples": 32, "network.sparse": True}),
}


def start_training(data, distributed=None):
    """Return an `EncoderTraining` of a seeded, untrained model, in training mode."""
    torch.manual_seed(0)
    distributed = distributed or DistributedContext(CPU)
    local_dataset = LocalSequenceDataset(data.dataset, data.config, distributed)
    training = EncoderTraining(build_untrained_model(data), data, local_dataset, distributed)
    training.trainer.train()
    return training


def list_batches(training, count=None):
    return list(islice(training.create_loader(include_held_out=False).iter_batches(1), count))


def assert_same_states(expected, actual):
    assert actual.step == expected.step
    # Adam's update hides the gradient's scale, which the moments show.
    torch.testing.assert_close(actual.first_moments, expected.first_moments, rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(actual.second_moments, expected.second_moments, rtol=1e-3, atol=1e-9)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=1e-4)
    torch.testing.assert_close(actual.ema_weights, expected.ema_weights, rtol=0, atol=1e-4)
