"""The whole training step without a GPU: fixed shapes, no host sync, one device, and the CUDA graph's fallback."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distrec.core import telemetry
from distrec.core.devices import iter_tensors
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item import collator
from distrec.training import cuda_graph
from distrec.training.static_batch import BatchPadder
from tests.next_item.support import generate_interactions, prepare_test_data
from tests.training.support import CPU, STEP_CASES, assert_same_states, list_batches, start_training

META = torch.device("meta")


@pytest.fixture(scope="module")
def prepare_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("step")
    return lambda model, settings: prepare_test_data(*generate_interactions(100), directory, model=model, **settings)


class DeviceChecker(TorchDispatchMode):
    """Fails on an operator that mixes devices. A host sync fails by itself, as a meta tensor has no data."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_upload = operator is torch.ops.aten.copy_.default and tensors[0].is_meta
        assert is_upload or len({tensor.device for tensor in tensors}) <= 1, f"{operator} mixes devices"
        self.calls.append((operator, [tuple(tensor.shape) for tensor in tensors]))
        return operator(*args, **(kwargs or {}))


class MirroredContext(DistributedContext):
    """Rank 0 of two workers whose tensors have the same shapes."""

    world_size = 2

    def all_gather(self, tensor):
        return torch.cat([tensor, tensor])

    def reduce_scatter(self, tensor):
        return tensor[: len(tensor) // 2]

    def all_gather_object(self, value):
        raise AssertionError("a step must not pickle")


def trace_meta_steps(data, distributed):
    """Return the operators and shapes of two steps with different batches."""
    training, padder, traces = start_training(data, distributed), BatchPadder(pin_memory=False), []
    batches = list_batches(training, 4)
    assert len({tuple(tensor.shape for tensor in iter_tensors(batch)) for batch in batches}) > 1
    for batch in batches:
        padder.pad_batch(batch)
    training.trainer.train_step(padder.pad_batch(batches[0]))
    for batch in map(padder.pad_batch, batches[1:3]):
        with DeviceChecker() as checker:
            assert training.trainer.train_step(batch).is_meta
        traces.append(checker.calls)
    return traces


@pytest.mark.parametrize("case", STEP_CASES)
def test_a_step_has_fixed_shapes_and_no_host_sync(prepare_data, case):
    model, settings = STEP_CASES[case]
    first, second = trace_meta_steps(prepare_data(model, settings | {"precision": "auto"}), DistributedContext(META))
    assert first == second
    assert {torch.ops.aten._fused_adamw_.default, torch.ops.aten.lerp_.Scalar} <= {call[0] for call in first}


@pytest.mark.parametrize(("sparse", "sharded"), [(False, False), (True, False), (True, True)])
def test_a_distributed_step_has_fixed_shapes_and_no_host_sync(prepare_data, sparse, sharded):
    distributed = MirroredContext(META)
    distributed.shards_embeddings = sharded
    data = prepare_data("mabsrec", {"network.samples": 32, "network.sparse": sparse})
    first, second = trace_meta_steps(data, distributed)
    assert first == second
    assert torch.ops.distrec.scatter_rows.default in {call[0] for call in first}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("cl4srec", {}),
        ("duorec", {"network.sparse": True}),
        ("dcrec", {}),
        ("maerec", {}),
        ("mabsrec", {"preset": "paper"}),
    ],
)
def test_a_step_without_a_cuda_graph_has_no_host_sync(prepare_data, model, settings):
    training = start_training(prepare_data(model, settings), DistributedContext(META))
    [batch] = list_batches(training, 1)
    with DeviceChecker():
        assert training.trainer.train_step(batch).is_meta


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda encoded: encoded * encoded.max().item(), "meta tensors"),
        (lambda encoded: encoded.cpu().to(META), "meta tensor"),
        (lambda encoded: encoded[encoded[:, 0] > 0], "nonzero"),
        (lambda encoded: encoded.index_select(0, torch.arange(len(encoded))), "mixes devices"),
    ],
)
def test_the_meta_step_detects_a_host_sync_and_a_wrong_device(prepare_data, monkeypatch, fault, message):
    training = start_training(prepare_data("sasrec", {}), DistributedContext(META))
    [batch], encode_batch = list_batches(training, 1), training.encoder.encode_batch
    monkeypatch.setattr(training.encoder, "encode_batch", lambda *arguments: fault(encode_batch(*arguments)))
    with DeviceChecker(), pytest.raises(Exception, match=message):
        training.trainer.train_step(batch)


@pytest.mark.parametrize("case", STEP_CASES)
def test_padding_does_not_change_the_update(prepare_data, monkeypatch, case):
    monkeypatch.setattr(collator, "TARGETS_PER_GROUP", 20)
    model, settings = STEP_CASES[case]
    data, results = prepare_data(model, settings | {"network.dropout": 0}), []
    for stage_batch in (lambda batch: batch, BatchPadder(pin_memory=False).pad_batch):
        training = start_training(data)
        totals = torch.stack([training.trainer.train_step(stage_batch(each)) for each in list_batches(training, 3)])
        results.append((totals, training.trainer.state_dict()))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=0)
    assert_same_states(results[0][1], results[1][1])


def capture_on_cpu(function, inputs, device, error=0.0):
    """Stands in for a capture: `replay` reads the static inputs and overwrites the static outputs."""
    outputs = function(inputs)

    def replay():
        for output, value in zip(outputs, function(inputs), strict=True):
            output.copy_(value * (1 + error))

    return cuda_graph.CapturedGraph(replay, list(iter_tensors(inputs)), outputs)


def fail_to_capture(function, inputs, device):
    raise RuntimeError("operation not permitted when stream is capturing\nand a hint")


@pytest.mark.parametrize(
    ("capture_graph", "cause"),
    [
        (capture_on_cpu, None),
        (fail_to_capture, "not permitted when stream is capturing"),
        (lambda *arguments: capture_on_cpu(*arguments, error=0.5), "differs from the eager step's"),
    ],
)
def test_a_failed_or_wrong_capture_falls_back_to_eager_and_says_so(prepare_data, monkeypatch, capture_graph, cause):
    monkeypatch.setattr(cuda_graph, "capture_graph", capture_graph)
    data, states = prepare_data(*STEP_CASES["row-sparse"]), []
    with telemetry.use_sink((messages := []).append):
        for uses_graph in (False, True):
            training, padder = start_training(data), BatchPadder(pin_memory=False)
            trainer = training.trainer
            trainer.graph_runner = cuda_graph.CudaGraphRunner(trainer._compute_gradients, CPU) if uses_graph else None
            for step, batch in enumerate(list_batches(training, 6)):
                cuda_graph.seed_device(CPU, step)
                trainer.train_step(padder.pad_batch(batch))
            states.append(trainer.state_dict())
    assert_same_states(*states)
    assert bool(trainer.graph_runner.graphs) == (cause is None)
    assert [cause in message and "eagerly" in message for message in messages] == [True] * bool(cause)
