from collections import Counter

import pytest

from distrec.config.reading import ReaderConfig
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.sources import build_read_plan, check_skipped, read_all

REQUIRED = (c.USER, c.ITEM)
OPTIONAL = (c.TIME, c.EVENT_TYPE, c.RATING, c.TEXT, c.PROPENSITY, c.ORDER, c.QUANTITY)


def build_plan(source, columns=None, **read):
    return build_read_plan(source, ReaderConfig(columns=columns or {}, read=read), REQUIRED, OPTIONAL)


def read_events(source, columns=None, **read):
    """The columns as lists, after the check that a run makes."""
    read_plan = build_plan(source, columns, **read)
    table = read_all(read_plan)
    check_skipped(read_plan, Counter(filter(None, table[c.SKIPPED].to_pylist())), len(table))
    return table.to_pydict()


def get_error_message(source, columns=None, **read):
    with pytest.raises(InputError) as caught:
        read_events(source, columns, **read)
    return str(caught.value)


def build_log(column, values):
    """A CSV event log in which one column has these values."""
    names = dict.fromkeys((c.USER, c.ITEM, column))
    rows = [names, *([str(value) if name == column else "x" for name in names] for value in values)]
    return "".join(",".join(row) + "\n" for row in rows)
