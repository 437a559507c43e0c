"""The `order_id` and `quantity` columns."""

import pyarrow as pa
import pytest

from distrec.data import interactions
from distrec.data.schema import columns as c
from distrec.runtime.local_data import LocalDataExecutor
from tests.reading.support import build_plan, get_error_message, read_events


@pytest.mark.parametrize("header", ["InvoiceNo,Quantity", "order_number,qty", "transaction_id,Qty Ordered"])
def test_orders_and_quantities_reach_the_shards(write_file, header):
    path = write_file(f"user,item,time,{header}\nu,a,1,50,2\nu,a,1,51,2\nu,a,2,C52,-1\nu,b,3,,\n")
    _, shards = interactions.shuffle_and_summarize(LocalDataExecutor(), build_plan(path), 100, lambda _, shard: shard)
    assert pa.concat_tables(shards).select([c.ORDER, c.QUANTITY]).to_pydict() == {
        c.ORDER: ["50", "51", "C52", None],
        c.QUANTITY: [2, 2, -1, None],
    }


def test_several_order_columns_are_not_ambiguous(write_file):
    path = write_file("user,item,transaction_id,invoice_no,units\nu,i,t,n,3\n")
    assert read_events(path)[c.ORDER] == ["n"]
    events = read_events(path, {c.ORDER: "transaction_id", c.QUANTITY: "units"})
    assert (events[c.ORDER], events[c.QUANTITY]) == (["t"], [3])


def test_quantities_as_spreadsheets_format_them(write_file):
    expected = {"(3)": -3, "3-": -3, "1 500": 1500, "1,500.5": 1500.5, "1.500,5": 1500.5, "1,500,000": 15e5}
    expected |= {"2,5": 2.5, "１２": 12, "#REF!": None}
    header = "user;item;qty\n"
    path = write_file(header + "".join(f"u;i;{text}\n" for text in expected))
    assert read_events(path)[c.QUANTITY] == list(expected.values())
    assert "line 3: qty '1.500' could have a decimal" in get_error_message(write_file(header + "u;i;1\nu;i;1.500\n"))
    assert "line 4: qty 'two' is not" in get_error_message(write_file(header + "u;i;1\nu;i;1\nu;i;two\n"))


def test_online_retail_needs_no_settings(real_data):
    events = read_events(real_data / "online-retail/invoices.csv.bz2")
    assert len(events[c.USER]) == 541_909
    assert [events[name][0] for name in (c.USER, c.ITEM, c.ORDER, c.QUANTITY)] == ["17850", "85123A", "536365", 6]
