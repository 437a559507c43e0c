"""Adapts the solver to the training loop's `Trainer` protocol. An epoch is one step of several sweeps."""

import copy

import torch
from torch import Tensor

from distrec.tasks.rating.solver import VariationalMFSolver
from distrec.tasks.rating.training_data import FACTOR_SWEEPS
from distrec.training.batch_sampler import DistributedBatchSampler, LocalRange
from distrec.training.data_loader import InMemoryDataLoader

# On a large dataset a sweep costs far more than validation, so validation runs more often.
SWEEPS_PER_EPOCH, LARGE_SWEEPS_PER_EPOCH = 5, 3
FULL_BATCH_LOADER = InMemoryDataLoader(
    DistributedBatchSampler([LocalRange(0, 1, slice(0, 1))], target_count=1, batch_size=1, seed=0), lambda *_: None
)


class SolverTrainer:
    def __init__(self, solver: VariationalMFSolver, is_large: bool) -> None:
        self.solver, self.is_large = solver, is_large
        self.sweeps_per_epoch = LARGE_SWEEPS_PER_EPOCH if is_large else SWEEPS_PER_EPOCH
        self.distributed = solver.distributed

    def train(self) -> None:
        """The solver has no modes."""

    eval = train

    def train_step(self, batch: None) -> Tensor:
        # On a small dataset validation is too noisy to compare solvers whose factors have not converged.
        sweep_count = (
            FACTOR_SWEEPS
            if self.solver.factor_count and not self.solver.sweep_count and not self.is_large
            else self.sweeps_per_epoch
        )
        losses = [self.solver.run_sweep() for _ in range(sweep_count)]
        return torch.tensor([losses[-1], 1], device=self.distributed.device)

    def state_dict(self) -> VariationalMFSolver:
        return copy.copy(self.solver)

    def load_state_dict(self, state: VariationalMFSolver) -> None:
        self.solver = state
