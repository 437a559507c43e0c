"""Item attributes from the catalog, as sparse matrices with one row per item."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from distrec.core import arrays
from distrec.data.schema.columns import BRAND, CATEGORIES, TITLE

# Scripts written without spaces are tokenized into single characters.
_UNSPACED_SCRIPT_PATTERN = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
_WORD_SEPARATOR_PATTERN = r"[^\pL\pM\pN]+"


@dataclass(frozen=True)
class ItemFeatures:
    """Multi-hot matrices. `words` omits the words that occur in only one title."""

    categories: sparse.csr_array
    brands: sparse.csr_array
    words: sparse.csr_array

    @classmethod
    def from_catalog(cls, catalog: pa.Table) -> ItemFeatures:
        return cls(**{kind: matrix for kind, (matrix, _) in _build_feature_matrices(catalog).items()})

    @property
    def item_count(self) -> int:
        return self.categories.shape[0]

    def get_attribute_matrix(self) -> sparse.csr_array:
        """The category columns followed by the brand columns."""
        return sparse.hstack([self.categories, self.brands], format="csr")

    def to_arrays(self) -> arrays.NamedArrays:
        matrices = {"categories": self.categories, "brands": self.brands, "words": self.words}
        groups = (arrays.add_prefix(prefix, arrays.from_matrix(matrix)) for prefix, matrix in matrices.items())
        return {key: array for group in groups for key, array in group.items()}

    @classmethod
    def from_arrays(cls, stored: arrays.NamedArrays) -> ItemFeatures:
        return cls(
            *(arrays.to_matrix(arrays.select_prefix(name, stored)) for name in ("categories", "brands", "words"))
        )


def get_feature_names(catalog: pa.Table) -> dict[str, pa.Array]:
    """The column names of each matrix of `ItemFeatures`."""
    return {kind: names for kind, (_, names) in _build_feature_matrices(catalog).items()}


def compute_tf_idf(attributes: sparse.csr_array) -> sparse.csr_array:
    """Weight the columns by inverse document frequency, and normalize each row to unit length."""
    idf = np.log((1 + attributes.shape[0]) / (1 + attributes.sum(axis=0))) + 1e-3
    weighted = sparse.csr_array((idf[attributes.indices], attributes.indices, attributes.indptr), attributes.shape)
    return divide_rows(weighted, np.sqrt(weighted.power(2).sum(axis=1)))


def divide_rows(matrix: sparse.csr_array, divisors: np.ndarray) -> sparse.csr_array:
    data = (matrix.data / np.repeat(divisors, np.diff(matrix.indptr))).astype(np.float32)
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _build_feature_matrices(catalog: pa.Table) -> dict[str, tuple[sparse.csr_array, pa.Array]]:
    def get_column(name: str, type: pa.DataType) -> pa.Array:
        present = name in catalog.column_names
        return catalog[name].combine_chunks() if present else pa.nulls(len(catalog), type)

    titles = pc.utf8_lower(pc.utf8_normalize(get_column(TITLE, pa.string()), "NFKC"))
    words = pc.split_pattern_regex(
        pc.replace_substring_regex(titles, _UNSPACED_SCRIPT_PATTERN, r" \1 "), _WORD_SEPARATOR_PATTERN
    )
    brands = pa.ListArray.from_arrays(np.arange(len(catalog) + 1, dtype=np.int32), get_column(BRAND, pa.string()))
    categories = get_column(CATEGORIES, pa.list_(pa.string()))
    return {
        "categories": _encode_multi_hot(categories, 1),
        "brands": _encode_multi_hot(brands, 1),
        "words": _encode_multi_hot(words, 2),
    }


def _encode_multi_hot(lists: pa.ListArray, min_item_count: int) -> tuple[sparse.csr_array, pa.Array]:
    attributes = pc.list_flatten(lists)
    is_nonempty = pc.not_equal(attributes, "").fill_null(False)
    encoded = attributes.filter(is_nonempty).dictionary_encode()
    rows = pc.list_parent_indices(lists).filter(is_nonempty).to_numpy().astype(np.int32)
    shape = (len(lists), len(encoded.dictionary))
    matrix = sparse.csr_array((np.ones(len(rows), np.float32), (rows, encoded.indices.to_numpy())), shape)
    matrix.data[:] = 1
    is_frequent = matrix.sum(axis=0) >= min_item_count
    matrix = matrix[:, is_frequent]
    matrix.sort_indices()
    return matrix, encoded.dictionary.filter(is_frequent)
