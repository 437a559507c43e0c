"""Variational Bayesian matrix factorization by coordinate ascent, one row of a parameter table at a time.

User tables are sharded across workers. The other tables are replicated, and their statistics are all-reduced.
"""

import copy
from dataclasses import dataclass

import numpy as np

from distrec.config.rating import PredictorConfig
from distrec.core.distributed import DistributedContext
from distrec.core.jit import jit
from distrec.tasks.rating.parallel import parallel_map_chunks
from distrec.tasks.rating.priors import GaussianLikelihood, GaussianPrior
from distrec.tasks.rating.reductions import all_reduce_mean, all_reduce_sum
from distrec.tasks.rating.terms import (
    AGE,
    ALL,
    ITEM,
    ITEM_AGE,
    USER,
    USER_DAY,
    USER_TABLES,
    TableIndices,
    TableValues,
    Term,
    build_terms,
)

# Each bias table, and the nested bias table that is fitted jointly with it.
NESTED_TABLES = {USER: USER_DAY, ITEM: ITEM_AGE}
# The factors' posterior variance, which shrinks them, is ramped up over this many sweeps. Their prior variances are
# learned only afterward.
WARMUP_SWEEPS = 8
# A factor that explains less than this fraction of the noise variance is pruned.
PRUNE_THRESHOLD = 1e-5
# The initial prior variances, for ratings of variance 1, and the weight of a bias's initial variance.
INITIAL_FACTOR_VARIANCE = 0.1
INITIAL_BIAS_VARIANCES = {ALL: 1, USER: 0.1, ITEM: 0.07, AGE: 0.002, USER_DAY: 0.03, ITEM_AGE: 0.01}
PRIOR_PSEUDOCOUNT = 20

# The product of a term's other tables: an index per rating, and the first and second moments that it refers to.
CofactorMoments = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class TableLayout:
    """The structure of the parameter tables, which is independent of the targets and their weights."""

    indices: TableIndices
    sizes: dict[str, int]
    # For each entry of a nested table, the index of its parent entry.
    parents: dict[str, np.ndarray]
    features: dict[str, np.ndarray]


@dataclass(frozen=True)
class RegressionTargets:
    values: np.ndarray
    # 1 for an independent rating, less for a duplicate or a filled row, and 0 for a row without a target.
    sample_weights: np.ndarray
    # Inverse propensity weights.
    ips_weights: np.ndarray
    # Per user: True if their rows update only their own parameters.
    dropped_users: np.ndarray
    # The regression slope of the targets on the ratings. A bias fitted to sentiment scores is shrunk by this factor
    # already, so its penalty is multiplied by it.
    target_slope: float


class VariationalMFSolver:
    def __init__(
        self,
        settings: PredictorConfig,
        layout: TableLayout,
        targets: RegressionTargets,
        distributed: DistributedContext,
        seed: int,
        prior_pseudocount: float = PRIOR_PSEUDOCOUNT,
    ) -> None:
        self.settings, self.layout, self.targets, self.distributed = settings, layout, targets, distributed
        self.terms = build_terms(settings)
        self.sweep_count = 0
        rows = {table: row + 1 for tables, row in self.terms for table in tables}
        self.values: TableValues = {table: np.zeros((count, layout.sizes[table])) for table, count in rows.items()}
        self._init_weights(targets)
        mean = all_reduce_mean(distributed, targets.values, self.noise_weights)
        self.target_variance = self.noise_variance = max(
            all_reduce_mean(distributed, (targets.values - mean) ** 2, self.noise_weights), 1e-12
        )
        rng = np.random.default_rng(seed)
        self.priors: dict[tuple[str, int], list[GaussianPrior]] = {}
        for tables, row in self.terms:
            variance = (
                INITIAL_BIAS_VARIANCES[tables[0]] * self.target_variance
                if len(tables) == 1
                else INITIAL_FACTOR_VARIANCE * self.target_variance**0.5
            )
            for table in tables:
                self.priors[table, row] = self._build_priors(table, variance, prior_pseudocount * (len(tables) == 1))
            if len(tables) > 1:
                self.values[ITEM][row] = self._init_item_factor(row, rng) * variance**0.5 if row else 1
            if len(tables) > 2:
                self.values[AGE][row] = 1
        self.second_moments = {table: values**2 for table, values in self.values.items()}
        self.residuals = targets.values.copy()

    def __copy__(self) -> VariationalMFSolver:
        """An independent solver that shares only the state that sweeps do not modify."""
        clone = object.__new__(VariationalMFSolver)
        mutable_state = {
            name: copy.deepcopy(vars(self)[name]) for name in ("terms", "values", "second_moments", "residuals")
        }
        priors = {key: [copy.copy(prior) for prior in priors] for key, priors in self.priors.items()}
        vars(clone).update(vars(self), **mutable_state, priors=priors)
        return clone

    def warm_start_from(self, factors: np.ndarray, known: np.ndarray) -> VariationalMFSolver:
        """Initialize the factors of the items in the mask `known` from `factors`. Call before the first sweep."""
        if len(factors):
            self.values[ITEM][1:, known] = factors[:, known]
            self.second_moments[ITEM] = self.values[ITEM] ** 2
        return self

    @property
    def factor_count(self) -> int:
        return sum(len(tables) > 1 for tables, _ in self.terms)

    def run_sweep(self, learn: bool = True, penalty: float = 1.0) -> float:
        """Update every value once. Returns the weighted mean squared error."""
        posterior_variance = 0.0
        for term in list(self.terms):
            tables = term[0]
            if len(tables) > 1:
                posterior_variance += self._update_product(term, learn and self.sweep_count > WARMUP_SWEEPS, penalty)
            elif self.settings.kind == "mean" or tables[0] == ALL:
                self._update_mean(tables[0])
            elif tables[0] not in NESTED_TABLES.values():
                posterior_variance += self._update_bias(tables[0], learn, penalty * self.targets.target_slope)
        self.sweep_count += 1
        loss = all_reduce_mean(self.distributed, self.residuals**2, self.noise_weights)
        if learn:
            self.noise_variance = max(
                loss + all_reduce_sum(self.distributed, [posterior_variance])[0] / (self.total_weight or 1),
                1e-3 * self.target_variance,
            )
        return loss

    def run_sweeps(self, sweep_count: int, learn: bool = True, penalty: float = 1.0) -> VariationalMFSolver:
        for _ in range(sweep_count):
            self.run_sweep(learn, penalty)
        return self

    def _init_weights(self, targets: RegressionTargets) -> None:
        user_weights = targets.sample_weights * targets.ips_weights
        shared = user_weights * ~targets.dropped_users[self.layout.indices[USER]]
        self.weights = {table: user_weights if table in USER_TABLES else shared for table in self.values}
        self.noise_weights = shared
        self.total_weight = all_reduce_sum(self.distributed, [shared.sum()])[0]
        self.dropped = {USER: targets.dropped_users, USER_DAY: targets.dropped_users[self.layout.parents[USER_DAY]]}
        self.any_dropped = bool(all_reduce_sum(self.distributed, [targets.dropped_users.sum()])[0])
        # A large IPS weight makes a rating represent more pairs, but not more precise. Each value's likelihood is
        # therefore scaled to its effective sample size.
        self.precision_scales = {}
        for table in (each for each in (USER, ITEM, AGE) if each in self.values and self.settings.kind != "mean"):
            index, weights = self.layout.indices[table], self.weights[table]
            sums = [
                np.bincount(index, each, self.layout.sizes[table]) for each in (weights, weights * targets.ips_weights)
            ]
            first, second = sums if table in USER_TABLES else all_reduce_sum(self.distributed, np.stack(sums))
            self.precision_scales[table] = first / np.maximum(second, 1e-300)

    def _init_item_factor(self, row: int, rng: np.random.Generator) -> np.ndarray:
        """Initializes from the implicit features: items with the same raters tend to have similar factors."""
        features = self.layout.features.get(ITEM, np.zeros((self.layout.sizes[ITEM], 0)))
        return features[:, row] if row < features.shape[1] else rng.standard_normal(len(features))

    def _build_priors(self, table: str, variance: float, prior_pseudocount: float) -> list[GaussianPrior]:
        """Dropped users get a separate prior, so that they do not affect the other users' prior."""
        distributed = self.distributed if table in USER_TABLES else None
        constant = np.ones((self.layout.sizes[table], 1))
        features = constant if self.settings.kind == "tensor" else self.layout.features.get(table)
        priors = [GaussianPrior(variance, features, distributed, prior_pseudocount)]
        if table in USER_TABLES and self.any_dropped:
            priors.append(GaussianPrior(variance, constant if table == USER else None, distributed, 1.0))
        return priors

    def _split_by_prior(
        self, table: str, row: int, likelihood: GaussianLikelihood
    ) -> list[tuple[GaussianPrior, GaussianLikelihood, np.ndarray | bool]]:
        priors = self.priors[table, row]
        if len(priors) == 1:
            return [(priors[0], likelihood, True)]
        masks = (~self.dropped[table], self.dropped[table])
        return [(prior, likelihood.apply_mask(mask), mask) for prior, mask in zip(priors, masks, strict=True)]

    def _compute_posterior(
        self, table: str, row: int, likelihood: GaussianLikelihood, learn: bool, penalty: float
    ) -> np.ndarray:
        """The posterior means in row 0, and the posterior variances in row 1."""
        result = np.empty((2, self.layout.sizes[table]))
        for prior, masked_likelihood, mask in self._split_by_prior(table, row, likelihood):
            np.copyto(result, prior.compute_posterior(masked_likelihood, learn, penalty), where=mask)
        return result

    def _accumulate_statistics(self, table: str, current: np.ndarray, cofactor: CofactorMoments) -> np.ndarray:
        index, weights, (cofactor_indices, *moments) = self.layout.indices[table], self.weights[table], cofactor
        first, *others = parallel_map_chunks(
            lambda chunk: _accumulate_rows(
                index[chunk], current, weights[chunk], self.residuals[chunk], cofactor_indices[chunk], *moments
            ),
            len(index),
            max_threads=len(index) // len(current) // 2,
        )
        sums = sum(others, first)
        return sums if table in USER_TABLES else all_reduce_sum(self.distributed, sums)

    def _update_residuals(self, table: str, change: np.ndarray, cofactor: CofactorMoments) -> None:
        index, (cofactor_indices, means, _) = self.layout.indices[table], cofactor
        parallel_map_chunks(
            lambda chunk: _subtract_change(index[chunk], change, self.residuals[chunk], cofactor_indices[chunk], means),
            len(index),
        )

    def _get_unit_cofactor(self) -> CofactorMoments:
        return self.layout.indices[ALL], np.ones(1), np.ones(1)

    def _update_mean(self, table: str) -> None:
        current = self.values[table][0]
        count, total, _ = self._accumulate_statistics(table, current, self._get_unit_cofactor())
        means = total / np.maximum(count, 1e-300)
        self._update_residuals(table, means - current, self._get_unit_cofactor())
        current[:] = means

    def _update_bias(self, table: str, learn: bool, penalty: float) -> float:
        """Returns this worker's contribution to the expected squared error that is due to posterior variance."""
        nested_table = NESTED_TABLES[table] if NESTED_TABLES.get(table) in self.values else table
        parents = self.layout.parents[nested_table] if nested_table != table else np.arange(self.layout.sizes[table])
        before = self.values[table][0][parents] + (self.values[nested_table][0] if nested_table != table else 0)
        count, total, _ = self._accumulate_statistics(nested_table, before, self._get_unit_cofactor())
        scale = self.precision_scales[table][parents] / self.noise_variance
        likelihood = GaussianLikelihood(count * scale, total * scale)
        if nested_table == table:
            after, posterior_variance = self._compute_posterior(table, 0, likelihood, learn, penalty)
            self.values[table][0] = after
        else:
            groups = self._split_by_prior(nested_table, 0, likelihood)
            variance = sum(prior.variance / penalty * mask for prior, _, mask in groups)
            marginal = likelihood.marginalize_values(variance)
            coarse = GaussianLikelihood(*(np.bincount(parents, each, self.layout.sizes[table]) for each in marginal))
            self.values[table][0], coarse_variance = self._compute_posterior(table, 0, coarse, learn, penalty)
            mean, posterior_variance = self.values[table][0][parents], coarse_variance[parents]
            self.values[nested_table][0] = variance * (marginal.information - marginal.precision * mean)
            for prior, masked_likelihood, _ in groups if learn else ():
                prior.update_variance(masked_likelihood, mean, posterior_variance)
            shrinkage = 1 - variance * marginal.precision
            after, posterior_variance = (
                mean + self.values[nested_table][0],
                shrinkage * (variance + shrinkage * posterior_variance),
            )
        self._update_residuals(nested_table, after - before, self._get_unit_cofactor())
        return float(
            count * ~self.dropped[nested_table] @ posterior_variance
            if table in USER_TABLES
            else count @ posterior_variance / self.distributed.world_size
        )

    def _update_product(self, term: Term, learn: bool, penalty: float) -> float:
        tables, row = term
        for table in tables:
            cofactor = self._get_cofactor([other for other in tables if other != table], row)
            current = self.values[table][row]
            second, total, first = self._accumulate_statistics(table, current, cofactor)
            # The square root, because the full scaling would prune real factors before they converge.
            scale = np.sqrt(self.precision_scales[table]) / self.noise_variance
            means, variances = self._compute_posterior(
                table, row, GaussianLikelihood(second * scale, total * scale), learn, penalty
            )
            explained = first @ means**2
            self._update_residuals(table, means - current, cofactor)
            current[:], self.second_moments[table][row] = (
                means,
                means**2 + variances * min(1, self.sweep_count / WARMUP_SWEEPS),
            )
        # The last table is replicated, so these sums are equal on all workers.
        if learn and explained < PRUNE_THRESHOLD * self.noise_variance * self.total_weight:
            self._update_residuals(table, -current, cofactor)
            current[:] = 0
            self.terms.remove(term)
        return float(second @ self.second_moments[table][row] - explained) / self.distributed.world_size

    def _get_cofactor(self, tables: list[str], row: int) -> CofactorMoments:
        first, *others = [
            (self.layout.indices[each], self.values[each][row], self.second_moments[each][row]) for each in tables
        ]
        if not others:
            return first
        means, squares = (first[moment][first[0]] * others[0][moment][others[0][0]] for moment in (1, 2))
        return np.arange(len(means), dtype=np.int32), means, squares


@jit
def _accumulate_rows(
    index: np.ndarray,
    current: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
    cofactor_indices: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
) -> np.ndarray:
    """`index` must not contain -1. Consecutive rows with the same index are accumulated in registers."""
    sums = np.zeros((3, len(current)))
    entry, second, total, first = np.uint32(0), 0.0, 0.0, 0.0
    for row in range(len(index)):
        if index[row] != entry:
            sums[0, entry], sums[1, entry], sums[2, entry] = second, total, first
            entry = np.uint32(index[row])
            second, total, first = sums[0, entry], sums[1, entry], sums[2, entry]
        cofactor = np.uint32(cofactor_indices[row])
        weighted = weights[row] * means[cofactor]
        second += weights[row] * squares[cofactor]
        total += weighted * (residuals[row] + current[entry] * means[cofactor])
        first += weighted * means[cofactor]
    sums[0, entry], sums[1, entry], sums[2, entry] = second, total, first
    return sums


@jit
def _subtract_change(
    index: np.ndarray, change: np.ndarray, residuals: np.ndarray, cofactor_indices: np.ndarray, means: np.ndarray
) -> None:
    for row in range(len(index)):
        residuals[row] -= change[index[row]] * means[cofactor_indices[row]]
