"""One gradient step, and the state that steps change."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distrec.config.run import OptimizerConfig
from distrec.core.devices import to_device
from distrec.core.distributed import DistributedContext
from distrec.nn.embedding import EmbeddingTable
from distrec.training.adam import AdamW
from distrec.training.cuda_graph import CudaGraphRunner, GraphFunction
from distrec.training.embedding_optimizer import DenseEmbeddingOptimizer, RowWiseSparseOptimizer
from distrec.training.sharded_embedding_optimizer import RowShardedEmbeddingOptimizer
from distrec.training.static_batch import BatchLayout, StaticBatch

NamedTensors = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingState:
    """Everything that training changes, by name, on the CPU. It is the same at any worker count and ZeRO stage."""

    weights: NamedTensors
    ema_weights: NamedTensors
    first_moments: NamedTensors
    second_moments: NamedTensors
    step: int


class GradientTrainer:
    """Trains a module whose `forward(batch)` returns a summed loss and the number of its terms.

    The module's own parameters hold the moving average of the weights, so it can be scored or saved after `eval`. The
    live dense weights are one vector, which is all that the runtime's optimizer sees.

    A step fetches the row-sparse embeddings, computes the gradients, and updates. The middle phase has no collective
    and no side effect, so for a `StaticBatch` on a GPU it runs as a CUDA graph.

    Args:
        model: It moves to the worker's device, unless it has a sharded table, which may be too large for one.
        distributed: The worker's collectives.
        config: The learning rate, which must not be `auto`, and the decay of the moving average.
        table_decay: The fraction by which the embedding tables shrink at each step.
    """

    def __init__(
        self, model: nn.Module, distributed: DistributedContext, config: OptimizerConfig, table_decay: float = 0.0
    ) -> None:
        self._tables = {name: module for name, module in model.named_modules() if isinstance(module, EmbeddingTable)}
        has_sparse_table = any(table.sparse_features is not None for table in self._tables.values())
        is_sharded = distributed.shards_embeddings and has_sparse_table
        self.model = model.to("cpu" if is_sharded else distributed.device).eval()
        self.distributed = distributed
        self.ema_decay = config.average
        self.step_count = 0

        learning_rate = float(config.learning_rate)
        settings = (learning_rate, table_decay / learning_rate, distributed)
        self.dense_tables: dict[str, DenseEmbeddingOptimizer] = {}
        self.sparse_tables: dict[str, RowWiseSparseOptimizer] = {}
        for name, table in self._tables.items():
            if table.sparse_features is None:
                self.dense_tables[name] = DenseEmbeddingOptimizer(table.weight, *settings)
            else:
                optimizer_class = RowShardedEmbeddingOptimizer if is_sharded else RowWiseSparseOptimizer
                self.sparse_tables[name] = optimizer_class(table.weight, table.sparse_features, *settings)
        self._device_buffers = {
            name: buffer.to(distributed.device)
            for name, buffer in (model.named_buffers() if is_sharded else ())
            if name.rpartition(".")[0] not in self._tables
        }

        parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._ema_weights = self._flatten_weights({name: value.detach() for name, value in parameters.items()})
        for name, view in self._unflatten_weights(self._ema_weights).items():
            parameters[name].data = view
        self._weights = self._ema_weights.to(distributed.device, copy=True)
        # A host copy of the average would cost a sync per step, so it is brought up to date with the sharded table's.
        self._device_ema_weights = self._ema_weights.to(distributed.device)
        self._optimizer = (distributed.optimizer_factory or AdamW)(self._weights, learning_rate)

        is_cuda = distributed.device.type == "cuda"
        self.graph_runner = CudaGraphRunner(self._compute_gradients, distributed.device) if is_cuda else None
        self._static_inputs: tuple[BatchLayout, Tensor, Any] | None = None

    def train(self) -> None:
        self.model.train()

    def eval(self) -> None:
        """Bring the module's weights up to date, and switch it to evaluation mode."""
        self._publish_average()
        self.model.eval()

    def train_step(self, batch: Any) -> Tensor:
        """Update on this worker's slice of a batch, which may be None. Returns the global summed loss and count."""
        distributed = self.distributed
        compute_gradients: GraphFunction = self._compute_gradients
        if isinstance(batch, StaticBatch):
            batch, compute_gradients = self._copy_static_batch(batch), self.graph_runner or compute_gradients
        else:
            batch = to_device(batch, distributed.device)
        for sparse_optimizer in self.sparse_tables.values():
            batch = batch._replace(lookup=sparse_optimizer.fetch_embeddings(batch.lookup))

        local_totals, *gradients = compute_gradients(batch)
        totals = distributed.all_reduce(local_totals.clone())
        if distributed.world_size > 1:
            torch._foreach_mul_(gradients, local_totals[1].clamp(min=1) / totals[1].clamp(min=1))

        # Early steps weigh more, or the average would retain the random initialization.
        ema_rate = max(1 - self.ema_decay, 9 / (10 + self.step_count))
        self.step_count += 1
        self._optimizer.step(gradients.pop(0))
        self._device_ema_weights.lerp_(self._weights, ema_rate)
        for dense_optimizer in self.dense_tables.values():
            dense_optimizer.update_table(gradients.pop(0), ema_rate)
        for sparse_optimizer in self.sparse_tables.values():
            sparse_optimizer.update_table(batch.lookup, gradients.pop(0), ema_rate)
        return totals

    def state_dict(self) -> TrainingState:
        self._publish_average()
        table_states = {name: each.get_state() for name, each in (self.dense_tables | self.sparse_tables).items()}

        def copy_to_host(dense: Tensor, tables: NamedTensors) -> NamedTensors:
            return {name: each.to("cpu", copy=True) for name, each in (self._unflatten_weights(dense) | tables).items()}

        weights, first_moments, second_moments = (
            copy_to_host(dense, {name: state[index] for name, state in table_states.items()})
            for index, dense in enumerate((self._weights, *self._optimizer.get_moments()))
        )
        ema_weights = copy_to_host(self._ema_weights, {name: table.weight for name, table in self._tables.items()})
        return TrainingState(weights, ema_weights, first_moments, second_moments, self.step_count)

    def load_state_dict(self, state: TrainingState) -> None:
        weights, first_moments, second_moments = (
            self._flatten_weights(tensors).to(self.distributed.device)
            for tensors in (state.weights, state.first_moments, state.second_moments)
        )
        self._optimizer.load_state(weights, (first_moments, second_moments), state.step)
        self._ema_weights.copy_(self._flatten_weights(state.ema_weights))
        self._device_ema_weights.copy_(self._ema_weights)
        for name, optimizer in (self.dense_tables | self.sparse_tables).items():
            self._tables[name].weight.copy_(state.ema_weights[name])
            moments = (state.first_moments[name], state.second_moments[name])
            optimizer.load_state(state.weights[name], moments, state.step)
        self.step_count = state.step

    def _compute_gradients(self, batch: Any) -> tuple[Tensor, ...]:
        """Return the summed loss with its count, and the gradients of the mean: dense, dense tables, sparse table."""
        leaves = [self._weights, *(optimizer.weights for optimizer in self.dense_tables.values())]
        leaves += [batch.lookup.embeddings_UD] if self.sparse_tables else []
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        if self.sparse_tables:
            batch = batch._replace(lookup=batch.lookup._replace(embeddings_UD=leaves[-1]))
        tables = {f"{name}.weight": leaf for name, leaf in zip(self.dense_tables, leaves[1:], strict=False)}
        tensors = self._unflatten_weights(leaves[0]) | tables | self._device_buffers
        if batch is None:
            return self._weights.new_zeros(2), *map(torch.zeros_like, leaves)
        loss, count = torch.func.functional_call(self.model, tensors, (batch,))

        totals = torch.stack([loss.detach().float(), loss.new_zeros((), dtype=torch.float32) + count])
        return totals, *torch.autograd.grad(loss / totals[1].clamp(min=1), leaves, materialize_grads=True)

    def _copy_static_batch(self, batch: StaticBatch) -> Any:
        """Copy the batch into the device buffer of its layout, and return the views of that buffer."""
        if not self._static_inputs or self._static_inputs[0] is not batch.layout:
            buffer = torch.empty_like(batch.buffer, device=self.distributed.device)
            self._static_inputs = (batch.layout, buffer, batch.layout.create_views(buffer))
        _, buffer, views = self._static_inputs
        buffer.copy_(batch.buffer, non_blocking=True)
        return views

    def _publish_average(self) -> None:
        self._ema_weights.copy_(self._device_ema_weights)
        for optimizer in self.sparse_tables.values():
            optimizer.publish_average()

    def _unflatten_weights(self, vector: Tensor) -> NamedTensors:
        chunks = vector.split([shape.numel() for shape in self._shapes.values()])
        return {name: chunk.view(shape) for (name, shape), chunk in zip(self._shapes.items(), chunks, strict=True)}

    def _flatten_weights(self, tensors: NamedTensors) -> Tensor:
        return torch.cat([tensors[name].flatten() for name in self._shapes])
