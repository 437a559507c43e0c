"""The L2 penalty on one row of a table, as a Gaussian prior whose mean and variance are learned from the ratings.

The variances are updated with MacKay's fixed-point iteration, which maximizes the marginal likelihood.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distrec.core.distributed import DistributedContext
from distrec.core.jit import jit
from distrec.tasks.rating.reductions import all_reduce_sum


class GaussianLikelihood(NamedTuple):
    """A Gaussian likelihood per value, in canonical form: `information / precision` is the unregularized estimate."""

    precision: np.ndarray
    information: np.ndarray

    def marginalize_values(self, variance: float) -> GaussianLikelihood:
        """The likelihood of a mean around which the values are distributed with `variance`."""
        return GaussianLikelihood(
            *_marginalize(self.precision, self.information, np.broadcast_to(variance, self.precision.shape))
        )

    def apply_mask(self, mask: np.ndarray) -> GaussianLikelihood:
        return GaussianLikelihood(self.precision * mask, self.information * mask)


@dataclass
class GaussianPrior:
    variance: float
    # The prior mean is linear in these features. With None it is 0.
    features: np.ndarray | None
    # None if the likelihood is replicated on all workers.
    distributed: DistributedContext | None
    # The weight of the initial variance, as a number of values. It stabilizes the estimate for a small table.
    prior_pseudocount: float = 0.0

    def __post_init__(self) -> None:
        self.initial_variance = self.variance
        self.mean: np.ndarray | float = 0.0
        if self.features is not None:
            self.coefficient_variances = np.full(self.features.shape[1], self.variance / self.features.shape[1])

    def compute_posterior(
        self, likelihood: GaussianLikelihood, learn: bool, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each value's posterior mean and variance. `penalty` multiplies the learned prior precision."""
        if learn:
            self.update_variance(likelihood, self.mean)
        variance = self.variance / penalty
        marginal = likelihood.marginalize_values(variance)
        mean_variance = 0.0 if self.features is None else self._fit_mean(self.features, marginal, learn)
        deviation = variance * (marginal.information - marginal.precision * self.mean)
        shrinkage = 1 - variance * marginal.precision
        return self.mean + deviation, shrinkage * (variance + shrinkage * mean_variance)

    def update_variance(
        self, likelihood: GaussianLikelihood, mean: np.ndarray | float, mean_variance: np.ndarray | float = 0.0
    ) -> None:
        """One fixed-point update of `variance`. `mean_variance` is the posterior variance of `mean`."""
        mean, mean_variance = (np.broadcast_to(each, likelihood.precision.shape) for each in (mean, mean_variance))
        squares, effective_count = all_reduce_sum(
            self.distributed, np.array(_sum_variance_statistics(*likelihood, self.variance, mean, mean_variance))
        )
        if effective_count + self.prior_pseudocount > 0:
            variance = (squares + self.prior_pseudocount * self.initial_variance) / (
                effective_count + self.prior_pseudocount
            )
            self.variance = max(variance, 1e-6 * self.initial_variance)

    def _fit_mean(self, features: np.ndarray, marginal: GaussianLikelihood, learn: bool) -> np.ndarray:
        """Fit the prior mean by Bayesian linear regression, and return its posterior variance."""
        sums = all_reduce_sum(
            self.distributed, np.vstack([(features.T * marginal.precision) @ features, marginal.information @ features])
        )
        covariance = np.linalg.inv(sums[:-1] + np.diag(1 / self.coefficient_variances))
        coefficients = covariance @ sums[-1]
        self.mean = features @ coefficients
        if learn:
            effective_count = 1 - covariance.diagonal() / self.coefficient_variances
            self.coefficient_variances = self.coefficient_variances.copy()
            # The first feature is a log count or a constant. The others are exchangeable, and share one variance.
            for group in (slice(0, 1), slice(1, None)):
                squares, count = np.sum(coefficients[group] ** 2), effective_count[group].sum()
                self.coefficient_variances[group] = max(squares / max(count, 1e-9), 1e-6 * self.initial_variance)
        return np.einsum("gf,gf->g", features @ covariance, features)


# These are compiled because a table may have almost one value per rating, and NumPy would make several passes over it.
@jit
def _marginalize(precision: np.ndarray, information: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    marginal = np.empty((2, len(precision)))
    for index in range(len(precision)):
        shrinkage = 1 / (1 + precision[index] * variance[index])
        marginal[0, index], marginal[1, index] = precision[index] * shrinkage, information[index] * shrinkage
    return marginal[0], marginal[1]


@jit
def _sum_variance_statistics(
    precision: np.ndarray, information: np.ndarray, variance: float, mean: np.ndarray, mean_variance: np.ndarray
) -> tuple[float, float]:
    """The sum of squared deviations of the posterior means from `mean`, and the effective number of parameters."""
    squares = effective_count = 0.0
    for index in range(len(precision)):
        shrinkage = 1 / (1 + precision[index] * variance)
        squares += (variance * shrinkage * (information[index] - precision[index] * mean[index])) ** 2
        effective_count += (
            variance * shrinkage * precision[index] * (1 - mean_variance[index] * shrinkage * precision[index])
        )
    return squares, effective_count
