"""Event types: which are targets, which are only input, which count against an item, and which are dropped."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from distrec.config.next_item import EventTypesConfig
from distrec.core.errors import InputError
from distrec.data import ids
from distrec.data.schema.columns import SECOND
from distrec.data.schema.values import normalize_label
from distrec.data.sequences import SequenceWindows, UserSequences

MAX_EVENT_TYPES = 255
# The type of the events of a log without types, and the types of rows with a negative quantity.
UNTYPED, RETURN, PARTIAL_RETURN = "", "return", "partial return"
# The loss weight of a purchase, relative to the other target types.
PURCHASE_WEIGHT = 3.0


class EventKind(Enum):
    PURCHASE = auto()
    NEGATIVE = auto()
    IMPRESSION = auto()
    OTHER = auto()


# Matched against a type's name without its spaces and punctuation.
_KIND_PATTERNS = {
    EventKind.PURCHASE: (
        r"purchase[sd]?|buy|bought|order(s|ed|completed|placed)?|transaction(item)?|sale|checkoutcompleted"
    ),
    EventKind.NEGATIVE: (
        r"(order|product|item|purchase)?(return|refund|cancell?|cancell?ation|chargeback)(s|ed)?(order|item)?"
        r"|(product|item|cart)?(removed?|removal|deleted?)(item)?((from)?(cart|basket|bag|wishlist))?|disliked?"
    ),
    EventKind.IMPRESSION: (
        r".*impressions?|(product|item)?(shown|displayed|exposed|exposure)"
        r"|viewitemlist|listview|viewpromotion|productlist(viewed|filtered)|promotionviewed"
    ),
}


def classify_event_type(name: str) -> EventKind:
    letters = re.sub(r"[\W_]", "", name)
    return next((kind for kind, pattern in _KIND_PATTERNS.items() if re.fullmatch(pattern, letters)), EventKind.OTHER)


@dataclass(frozen=True)
class EventTypeVocabulary:
    """Maps event types to codes. A type's code is its index in `names`.

    Attributes:
        names: The target types, then the input-only types, then the negative types. Code 0 is always a target.
        target_type_count: The number of types that are predicted and scored.
        ignored_names: The types whose events are dropped.
        lead_hours: `events.lead_hours`.
        negative_type_count: The number of types that count against an item, such as returns.
        default_code: The type of a history entry that has none.
        order_names: The types whose events form orders.
    """

    names: list[str]
    target_type_count: int
    ignored_names: list[str]
    lead_hours: float | None
    negative_type_count: int = 0
    default_code: int = 0
    order_names: list[str] = field(default_factory=list)

    @classmethod
    def from_counts(
        cls, type_counts: Mapping[str, int], events_config: EventTypesConfig, order_names: Collection[str] = ()
    ) -> EventTypeVocabulary:
        """Assign a role to each type of `type_counts`, by `events_config` and else by the type's name."""
        found = [name for name, count in Counter(dict(sorted(type_counts.items()))).most_common() if count]
        if len(found) > MAX_EVENT_TYPES:
            raise InputError(
                f"event_type has {len(found):,} values, and at most {MAX_EVENT_TYPES} are supported. "
                "Name the column of event types with --set columns.event_type=NAME"
            )
        targets, ignored, negatives = (
            [normalize_label(name) for name in given]
            for given in (events_config.targets, events_config.ignore, events_config.negative)
        )
        if missing := [name for name in targets if name not in found]:
            named = ", ".join(map(repr, sorted(filter(None, found))))
            known = f"the types are {named}" if named else "there is no event_type"
            raise InputError(f"events.targets: no event has the type {missing[0]!r}; {known}")
        for key, names in (("ignore", ignored), ("negative", negatives)):
            if both := set(targets) & set(names):
                raise InputError(f"{min(both)!r} is in both events.targets and events.{key}")
        kinds = {name: classify_event_type(name) for name in found if name not in targets + ignored + negatives}
        ignored += [name for name, kind in kinds.items() if kind is EventKind.IMPRESSION or name == PARTIAL_RETURN]
        kept = [name for name in found if name not in ignored]
        negatives = [name for name in kept if name in negatives or kinds.get(name) is EventKind.NEGATIVE]
        positives = [name for name in kept if name not in negatives]
        if not positives:
            raise InputError(
                f"no event can be predicted: the types {', '.join(map(repr, found))} are all impressions, "
                "returns or in events.ignore; events.targets names the types to predict"
            )
        targets = [name for name in positives if name in targets] or positives
        names = targets + [name for name in positives if name not in targets] + negatives
        return cls(
            names=names,
            target_type_count=len(targets),
            ignored_names=ignored,
            lead_hours=events_config.lead_hours,
            negative_type_count=len(negatives),
            default_code=names.index(positives[0]),
            order_names=[name for name in names if name in order_names],
        )

    @classmethod
    def from_manifest(cls, entry: dict[str, Any]) -> EventTypeVocabulary:
        """The last three keys are absent in format 1."""
        return cls(
            entry["names"],
            entry["targets"],
            entry["ignored"],
            entry["lead_hours"],
            entry.get("negatives", 0),
            entry.get("default", 0),
            entry.get("orders", []),
        )

    def to_manifest(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "targets": self.target_type_count,
            "ignored": self.ignored_names,
            "lead_hours": self.lead_hours,
            "negatives": self.negative_type_count,
            "default": self.default_code,
            "orders": self.order_names,
        }

    @property
    def positive_type_count(self) -> int:
        return len(self.names) - self.negative_type_count

    @property
    def has_orders(self) -> bool:
        return bool(self.order_names)

    @cached_property
    def order_mask(self) -> np.ndarray:
        """Per code, whether events of the type form orders."""
        return np.array([name in self.order_names for name in self.names])

    @cached_property
    def purchase_mask(self) -> np.ndarray:
        """Per code, whether the type is a purchase."""
        is_purchase = np.array([classify_event_type(name) is EventKind.PURCHASE for name in self.names])
        return (is_purchase | self.order_mask) & (np.arange(len(self.names)) < self.positive_type_count)

    @cached_property
    def label_weights(self) -> np.ndarray:
        """Per code, the float32 loss weight of a label: 0 for non-targets, and 1 unless purchases are among others."""
        weights = np.zeros(len(self.names), np.float32)
        target_weights = np.where(self.purchase_mask[: self.target_type_count], PURCHASE_WEIGHT, 1)
        weights[: self.target_type_count] = target_weights / target_weights.min()
        return weights

    def encode_types(self, types: ids.IdArray) -> np.ndarray:
        """The code of each of `types`, or -1 for one that is ignored or unknown."""
        return ids.lookup_indices(types.fill_null(UNTYPED), pa.array(self.names, pa.string()))

    def encode_request_type(self, name: str | None) -> int:
        """The code of a history entry's type, or -1 if the entry is to be dropped."""
        if name is None:
            return self.default_code
        if name in self.names:
            return self.names.index(name)
        kind = classify_event_type(name)
        if name in self.ignored_names or kind is EventKind.IMPRESSION:
            return -1
        if kind is EventKind.NEGATIVE:
            return self.positive_type_count if self.negative_type_count else -1
        if self.names[: self.positive_type_count] == [UNTYPED]:
            return 0
        raise InputError(f"history: unknown event_type {name!r}; the model has {', '.join(map(repr, self.names))}")

    def is_target(self, sequences: UserSequences) -> np.ndarray:
        return sequences.event_types < self.target_type_count

    def is_negative(self, sequences: UserSequences) -> np.ndarray:
        return sequences.event_types >= self.positive_type_count

    def get_blocked_mask(self, windows: SequenceWindows) -> np.ndarray:
        """Per token, whether its item must not be recommended even where seen items are allowed.

        Those are the items of an open order, and the items whose latest event in the window is negative.
        """
        sequences, is_blocked = windows.sequences, np.zeros(len(windows.event_indices), bool)
        if windows.is_order_open.any():
            order_starts = sequences.get_order_bounds(np.maximum(windows.ends - 1, 0))[0]
            cart_starts = np.where(windows.is_order_open, order_starts, windows.ends)
            is_blocked |= windows.event_indices >= cart_starts[windows.window_indices]
        if self.negative_type_count:
            is_negative = sequences.event_types[windows.event_indices] >= self.positive_type_count
            keys = windows.item_keys
            tokens = np.flatnonzero(np.isin(keys, keys[is_negative]))[::-1]
            latest_tokens = tokens[np.unique(keys[tokens], return_index=True)[1]]
            is_blocked[latest_tokens] |= is_negative[latest_tokens]
        return is_blocked

    def remove_leaking_events(self, sequences: UserSequences) -> UserSequences:
        """Drop the input-only events on a target's item that directly precede it or are within `lead_hours` of it.

        Nothing is dropped if `lead_hours` is None.
        """
        if self.lead_hours is None or self.target_type_count == self.positive_type_count or not sequences.offsets[-1]:
            return sequences
        user_indices, is_target = sequences.get_user_indices(), self.is_target(sequences)
        order = np.lexsort([sequences.item_ids, user_indices])
        positions = np.arange(len(order))
        next_target_positions = np.minimum.accumulate(np.where(is_target[order], positions, positions[-1])[::-1])[::-1]
        target = order[next_target_positions]
        is_same_user = user_indices[target] == user_indices[order]
        is_same_item = is_same_user & (sequences.item_ids[target] == sequences.item_ids[order])
        is_contiguous = target - order == next_target_positions - positions
        lead_times = sequences.timestamps[target] - sequences.timestamps[order]
        is_recent = (lead_times <= self.lead_hours * 3600 * SECOND) & (sequences.timestamps[target] != 0)
        keep_mask = is_target | self.is_negative(sequences)
        keep_mask[order] |= ~(is_same_item & is_target[target] & (is_contiguous | is_recent))
        return sequences.filter_events(keep_mask)
