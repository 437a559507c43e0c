"""Shops' product exports: variants inherit from their product, and several columns make up the availability."""

import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.schema import columns as c
from distrec.data.schema.values import is_list, null_unless


def _find_parent_rows(columns: dict[str, pa.Array]) -> pa.Array:
    """Return the row of each variant's product, or null."""
    parents = columns[c.PARENT]
    if c.PRODUCT not in columns:
        # Shopify: the rows of a product share a handle, and the first has the product's fields.
        return pc.index_in(parents, parents, skip_nulls=True)
    # WooCommerce: a variation names its product by SKU, or as "id:100".
    by_id = pc.index_in(parents, pc.binary_join_element_wise("id:", columns[c.PRODUCT], ""), skip_nulls=True)
    return pc.coalesce(by_id, pc.index_in(parents, columns[c.ITEM], skip_nulls=True))


def _inherit_values(values: pa.Array, parent_rows: pa.Array) -> pa.Array:
    is_blank = pc.equal(pc.list_value_length(values), 0) if is_list(values.type) else values.is_null()
    return pc.coalesce(pc.if_else(is_blank, values.take(parent_rows), values), values)


def merge_variant_columns(table: pa.Table) -> pa.Table:
    """Fold the `VARIANT_COLUMNS` of `table` into its attributes."""
    if not set(c.VARIANT_COLUMNS).intersection(table.column_names):
        return table
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    available = columns.pop(c.AVAILABLE, pa.nulls(len(table), pa.bool_()))
    # The stock does not limit sales if it is not tracked, or if the shop keeps selling without it.
    if c.STOCK_TRACKER in columns:
        available = null_unless(columns[c.STOCK_TRACKER].is_valid(), available)
    if c.STOCK_POLICY in columns:
        keeps_selling = pc.match_substring_regex(columns[c.STOCK_POLICY], "(?i)^(continue|true)$")
        available = pc.or_kleene(available, keeps_selling.fill_null(False))
    published = [columns[c.PUBLISHED]] if c.PUBLISHED in columns else []
    if c.PARENT in columns:
        parent_rows = _find_parent_rows(columns)
        published += [flags.take(parent_rows) for flags in published]
        columns |= {name: _inherit_values(x, parent_rows) for name, x in columns.items() if name != c.ITEM}
    for flags in published:
        available = pc.and_kleene(available, flags.fill_null(True))
    columns[c.AVAILABLE] = available
    return pa.table({name: values for name, values in columns.items() if name not in c.VARIANT_COLUMNS})
