"""Maps an input's column names to distrec's columns."""

import difflib
import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from distrec.config.reading import ColumnsConfig
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.schema.layouts import KNOWN_LAYOUTS, Layout

# Tiers of aliases for each column, in order of precedence. Two matches in one tier are ambiguous.
ALIASES: dict[str, tuple[str, ...]] = {
    c.USER: (
        "user uid customer_id cust_id client_id member_id visitor_id reviewer_id buyer_id shopper_id",
        "customer account_id username",
    ),
    c.SESSION: ("session user_session visit_id", "anonymous_id", "user_pseudo_id"),
    c.ITEM: (
        "item iid product_id sku sku_id asin parent_asin movie_id business_id article_id book_id track_id song_id "
        "video_id content_id stock_code product_code",
        "product movie isbn",
        "items_id products_id",
    ),
    c.TIME: (
        "time ts date datetime event_time event_timestamp event_ts created_at occurred_at unix_time timestamp_ms",
        "event_date order_date purchase_date invoice_date transaction_date review_date purchased_at rated_at t_dat",
    ),
    c.EVENT_TYPE: ("event event_name action action_type interaction_type behavior_type behaviour_type", ""),
    c.RATING: ("stars star_rating overall", "score"),
    c.TEXT: ("review review_text review_body", "comment body"),
    c.HEADLINE: ("review_headline review_title", "summary"),
    c.PROPENSITY: ("propensity_score", ""),
    # An export often has several of these, which all identify the order, so each is a tier of its own.
    c.ORDER: (
        *("order_number", "order_no", "invoice_no", "invoice_id", "invoice_number", "invoice", "transaction_id"),
        *("basket_id", "receipt_id"),
    ),
    c.QUANTITY: ("qty", "item_quantity", "product_quantity", "quantity_ordered", "qty_ordered", "order_quantity"),
    c.CATEGORIES: ("category genres genre", "tags category_name category_code product_category"),
    c.BRAND: ("brand_name", "manufacturer vendor"),
    c.TITLE: ("product_name product_title item_name movie_title", "name"),
    c.AVAILABLE: ("is_available availability in_stock", ""),
    c.RELEASED: ("release_date released_at launch_date", "release_year"),
}
TIME_LIKE = re.compile(r"(?i:time|(?<!up)(?<!vali)(?<!candi)date|[_ ](at|ts)$)|[a-z]At$")
UNUSED = ("", "none")


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` without case, punctuation, a RecBole type suffix or a unit in brackets."""
    name = re.sub(r":(token|float)(_seq)?$|(?<=.)[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]", "", name).casefold()


_TIERS = {
    column: [{normalize_column_name(n) for n in tier.split()} for tier in (column, *tiers)]
    for column, tiers in ALIASES.items()
}


def format_setting(key: str, value: str, section: str = "columns") -> str:
    return "--set " + shlex.quote(f"{section}.{key}={value}")


def _normalize_layout_name(name: str) -> str:
    return re.sub(r"(_\d+)+(?=\.)", "", name).casefold()


@lru_cache(maxsize=256)
def find_layout(names: tuple[str, ...]) -> Layout | None:
    keys = {name.casefold() for name in names}
    return next((x for x in KNOWN_LAYOUTS.values() if all(mark.casefold() in keys for mark in x.marks)), None)


def _get_layout_names(column: str, names: tuple[str, ...]) -> list[str]:
    """Return the normalized names that the layout of `names` gives to `column`, whether or not they are present."""
    layout = find_layout(names)
    return layout.columns[column].casefold().split("|") if layout and column in layout.columns else []


def _match_tiers(tiers: Sequence[set[str]], keys: Sequence[tuple[str, str]]) -> list[str]:
    """Return the names whose key is in the first of `tiers` that has any. `keys` pairs each name with its key."""
    return next(filter(None, ([name for name, key in keys if key in tier] for tier in tiers)), [])


def _find_date_and_time(candidates: Sequence[str], names: Sequence[str]) -> tuple[str, str] | None:
    """Find a pair such as `order_date` and `order_time` that includes all `candidates` for the timestamp."""
    by_key = {normalize_column_name(name): name for name in names}
    for key, date in by_key.items():
        time = by_key.get(key.replace("date", "time")) or by_key.get("timeofday")
        if "date" in key and time and candidates and {date, time}.issuperset(candidates):
            return date, time
    return None


@dataclass(frozen=True, eq=False)
class ColumnResolver:
    """The `required` and `optional` columns to find, and the names that the user `configured` for them."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    configured: ColumnsConfig
    _matches: dict[tuple[str, ...], dict[str, tuple[str, ...]]] = field(default_factory=dict, repr=False)
    _unseen_keys: dict[tuple[str, ...], list[str]] = field(default_factory=dict, repr=False)

    @property
    def is_catalog(self) -> bool:
        return self.required == (c.ITEM,)

    @property
    def columns(self) -> tuple[str, ...]:
        """The requested columns, and those that are merged into them."""
        columns = self.required + self.optional
        merged = {c.SESSION: c.USER, c.HEADLINE: c.TEXT, c.TIME_OF_DAY: c.TIME}
        columns += tuple(column for column, target in merged.items() if target in columns)
        return columns + c.VARIANT_COLUMNS * self.is_catalog

    def get_config_key(self, column: str) -> str:
        return "catalogue_id" if self.is_catalog and column == c.ITEM else column

    def _get_configured(self, column: str) -> str | None:
        return getattr(self.configured, self.get_config_key(column), None)

    def _find_in_layout(self, column: str, names: tuple[str, ...]) -> list[str]:
        if not (layout := find_layout(names)) or self._get_configured(column) is not None:
            return []
        if column in names and column not in layout.misleading_names:
            return []
        return [
            name for key in _get_layout_names(column, names) for name in names if _normalize_layout_name(name) == key
        ]

    def _find_candidates(self, column: str, names: tuple[str, ...], item_name: str = "") -> list[str]:
        """Match whole names first, and then the last key of nested ones that are beside or above `item_name`."""
        configured = self._get_configured(column)
        if configured in UNUSED and configured not in filter(None, names):
            return []
        keys = [(name, normalize_column_name(name)) for name in names]
        if configured is not None:
            exact = [name for name in names if name == configured]
            return exact or _match_tiers([{normalize_column_name(configured)}], keys)
        if from_layout := self._find_in_layout(column, names):
            return from_layout
        tiers = _TIERS.get(column, [])
        leaves = [
            (name, normalize_column_name(name.rpartition(".")[2]))
            for name in names
            if "." in name and (column == c.ITEM or item_name.startswith(name[: name.rindex(".") + 1]))
        ]
        if self.is_catalog and column == c.ITEM:
            catalog_tiers = [{normalize_column_name(self.configured.item_id or c.ITEM)}, *tiers[:2], {"id"}, *tiers[2:]]
            return _match_tiers(catalog_tiers, keys) or _match_tiers(tiers, leaves)
        return _match_tiers(tiers, keys) or _match_tiers(tiers, leaves)

    def match_columns(self, names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """Map each column to its candidates among `names`, without checking the result."""
        if names not in self._matches:
            claimed = {name: column for column in self.columns if (name := getattr(self.configured, column, None))}
            item_name = "".join(self._find_candidates(c.ITEM, names)[:1])
            matches = {}
            for column in self.columns:
                # A name that the user gave to another column still identifies the layout.
                free = tuple(name for name in names if claimed.get(name, column) == column)
                from_layout = [name for name in self._find_in_layout(column, names) if name in free]
                if candidates := from_layout or self._find_candidates(column, free, item_name):
                    matches[column] = tuple(candidates)
            is_detected = self.configured.timestamp is None and self.configured.time_of_day is None
            if is_detected and (pair := _find_date_and_time(matches.get(c.TIME, ()), names)):
                matches[c.TIME], matches[c.TIME_OF_DAY] = pair[:1], pair[1:]
            self._matches[names] = matches
        return self._matches[names]

    def count_recognized(self, names: Sequence[str]) -> int:
        """Count the requested columns that `names` contains."""
        return sum(bool(self._find_candidates(column, tuple(names))) for column in self.columns)

    def find_unseen_keys(self, names: tuple[str, ...]) -> list[str]:
        """Return the normalized JSON keys whose appearance beside `names` could change how the columns are resolved."""
        if names not in self._unseen_keys:
            matches, keys = self.match_columns(names), set()
            known = {_normalize_layout_name(name) for name in names}
            known_keys = {key for name in known for key in name.split(".")}
            for column in self.columns:
                configured = self._get_configured(column)
                expected = _get_layout_names(column, names) if configured is None else [configured.casefold()]
                for path in (name.split(".") for name in expected if name not in (*known, *UNUSED)):
                    keys.add(normalize_column_name(next((key for key in path if key not in known_keys), path[-1])))
                if configured is None and not self._find_in_layout(column, names):
                    chosen = {normalize_column_name(name.rpartition(".")[2]) for name in matches.get(column, ())}
                    for tier in _TIERS.get(column, []):
                        keys |= tier - chosen
                        if tier & chosen:
                            break
            self._unseen_keys[names] = sorted(filter(None, keys))
        return self._unseen_keys[names]

    def is_incomplete(self, names: tuple[str, ...]) -> bool:
        """Whether a required or configured column is absent from `names`."""
        found = {*self.match_columns(names)}
        found |= {c.USER} if c.SESSION in found else set()
        configured = (column for column in self.columns if self._get_configured(column) not in (None, *UNUSED))
        return not found.issuperset([*self.required, *configured])

    def resolve_columns(
        self, location: str, names: tuple[str, ...], partitions: tuple[str, ...] = ()
    ) -> dict[str, tuple[str, ...]]:
        """Map each column to its input names. The file's `names` take precedence over Hive `partitions`."""
        found = self.match_columns(partitions) | self.match_columns(names)
        for column, candidates in found.items():
            if len(candidates) > len(set(candidates)):
                raise InputError(f"{location} has two columns named {candidates[0]!r}: rename one")
            if len(candidates) > 1 and not self._find_in_layout(column, names):
                choices = " or ".join(format_setting(self.get_config_key(column), name) for name in candidates)
                raise InputError(f"{location}: {' and '.join(map(repr, candidates))} could be the {column}: {choices}")
        if c.TEXT not in found and not self.configured.headline:
            found.pop(c.HEADLINE, None)
        self._check_resolved(location, [*names, *partitions], found)
        return {column: found[column] for column in self.columns if column in found}

    def _check_resolved(self, location: str, names: list[str], found: dict[str, tuple[str, ...]]) -> None:
        unused = [name for name in names if not any(name in each for each in found.values())]
        for column in self.columns:
            key, configured = self.get_config_key(column), self._get_configured(column)
            # Names configured for the item file do not apply to an availability list, whose columns are all in use.
            if column in found or (self.is_catalog and not unused and column != c.ITEM):
                continue
            listing = f"Its columns are {', '.join(repr(name[:60]) for name in names[:30]) or 'none'}."
            if configured is not None and configured not in UNUSED:
                similar = difflib.get_close_matches(configured, unused, 1)
                hint = "".join(f" The closest is {format_setting(key, name)}" for name in similar)
                raise InputError(f"{location} has no column {configured!r}, which columns.{key} names. {listing}{hint}")
            if column in self.required and not (column == c.USER and c.SESSION in found):
                hint = f"Name it with {format_setting(key, 'NAME')}"
                if not found:
                    header = f"read.{'items_' * self.is_catalog}header={','.join(self.required)},..."
                    hint += f", or if there is no header give one: --set {header}"
                raise InputError(f"{location} has no {column} column. {listing} {hint}")
            if column == c.TIME and configured is None and (likely := next(filter(TIME_LIKE.search, unused), None)):
                raise InputError(
                    f"{location}: is {likely!r} the time of the event? If so, {format_setting(column, likely)}; "
                    f"to take the rows in file order, {format_setting(column, 'none')}"
                )
