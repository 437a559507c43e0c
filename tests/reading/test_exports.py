"""Exports of shops, trackers and databases."""

from collections import Counter

import pytest

from distrec.config.reading import ReaderConfig
from distrec.core import telemetry
from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.formats import excel, nested
from distrec.data.schema import columns as c
from tests.reading.cases import to_json
from tests.reading.export_cases import EXPORT_CASES
from tests.reading.support import build_log, get_error_message, read_events
from tests.reading.tables import to_xlsx


def read_case(case, directory):
    plan = case.build_plan(directory)
    rows = sources.read_all(plan).to_pylist()
    sources.check_skipped(plan, Counter(filter(None, (row[c.SKIPPED] for row in rows))), len(rows))
    return rows


def read_item_columns(path, *columns):
    items = sources.read_items(path, ReaderConfig())
    return {row[c.ITEM]: tuple(row[column] for column in columns) for row in items.to_pylist()}


@pytest.mark.parametrize("name", EXPORT_CASES)
def test_an_export_gives_its_events_or_its_error(name, tmp_path):
    case = EXPORT_CASES[name]
    if isinstance(case.expected, dict):
        case.assert_rows(read_case(case, tmp_path))
    else:
        with pytest.raises(InputError) as caught:
            read_case(case, tmp_path)
        assert case.expected in str(caught.value)


def test_a_column_that_would_recover_anonymous_rows_is_named(write_file):
    messages = []
    with telemetry.use_sink(messages.append):
        read_events(write_file("user_id,customer_note,cookie,item_id\nu,,c1,a\n,,c2,b\n"))
    assert messages == ["Rows with no user have a value in 'cookie': to read it, --set columns.session_id=cookie"]


def test_a_user_list_with_a_rounded_id_is_rejected(write_file):
    with pytest.raises(InputError, match=r"line 202\. It has been stored as a float"):
        sources.read_users(write_file(build_log(c.USER, [*range(200), "1.1E+18"])), ReaderConfig())


@pytest.mark.parametrize(
    "header",
    [
        "Handle,Title,Vendor,Product Category,Variant SKU,Variant Inventory Tracker,Variant Inventory Qty,"
        "Variant Inventory Policy,Status",
        "URL handle,Title,Vendor,Product category,SKU,Inventory tracker,Inventory quantity,"
        "Continue selling when out of stock,Status",
    ],
)
def test_shopify_variants_inherit_from_their_product(write_file, header):
    rows = """
tea,Tea,Acme,"Food, Drink > Tea",T-1,shopify,4,deny,active
tea,,,,T-2,shopify,0,deny,
tea,,,,T-3,shopify,0,continue,
tea,,,,T-4,,0,deny,
tea,,,,,,,,
mug,Mug,Other,Home,M-1,shopify,4,deny,draft
mug,,,,M-2,shopify,4,deny,
"""
    items = read_item_columns(write_file(header + rows), c.TITLE, c.BRAND, c.CATEGORIES, c.AVAILABLE)
    tea, mug = ("Tea", "Acme", ["Food, Drink", "Tea"]), ("Mug", "Other", ["Home"])
    assert items == {
        **{"T-1": (*tea, True), "T-2": (*tea, False), "T-3": (*tea, True), "T-4": (*tea, None)},
        **{"M-1": (*mug, False), "M-2": (*mug, False)},
    }


def test_a_shopify_export_without_status_uses_published(write_file):
    path = write_file("Handle,Published,Variant SKU,Variant Inventory Qty\ntea,true,T,1\nmug,false,M-1,1\nmug,,M-2,1\n")
    assert read_item_columns(path, c.AVAILABLE) == {"T": (True,), "M-1": (False,), "M-2": (False,)}


def test_shopify_numeric_skus_lose_their_apostrophe(write_file):
    path = write_file("Handle,Title,Variant SKU\ntea,Tea,'007\nmug,Mug,'tis\n")
    assert read_item_columns(path, c.TITLE) == {"007": ("Tea",), "'tis": ("Mug",)}


def test_woocommerce_variations_inherit_from_their_parent(write_file):
    path = write_file(r"""ID,Type,SKU,Name,Published,In stock?,Categories,Tags,Parent
1,variable,shirt,Shirt,1,1,"Clothing > Shirts, Sale",cotton,
2,variation,shirt-s,Shirt - S,1,backorder,,,shirt
3,variable,,Pan,-1,1,"Pots\, Pans",,
4,variation,pan-s,Pan - S,1,1,,,id:3
5,simple,cd,CD,1,0,"Music, Sale",,
""")
    assert read_item_columns(path, c.CATEGORIES, c.AVAILABLE) == {
        "shirt": (["Clothing", "Shirts", "Sale"], True),
        "shirt-s": (["Clothing", "Shirts", "Sale"], True),
        "pan-s": (["Pots, Pans"], False),
        "cd": (["Music", "Sale"], False),
    }


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["A > B, Sale", "Sale, A > C"], [["A", "B", "Sale"], ["Sale", "A", "C"]]),
        (["A > B|Sale", "C"], [["A", "B", "Sale"], ["C"]]),
        (["Food, Drink > Tea", "Toys > Pots, Pans"], [["Food, Drink", "Tea"], ["Toys", "Pots, Pans"]]),
    ],
)
def test_categories_with_a_list_and_a_path_separator(write_file, cells, expected):
    path = write_file("sku,categories\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells)))
    assert sources.read_items(path, ReaderConfig())[c.CATEGORIES].to_pylist() == expected


def test_availability_words(write_file):
    words = dict.fromkeys(
        ("instock", "onbackorder", "Pre-order", "1.2E+01", "https://schema.org/LimitedAvailability"), (True,)
    )
    words |= dict.fromkeys(
        ("out_of_stock", "Sold-out", "Not available", "http://schema.org/OutOfStock", "-2"), (False,)
    )
    path = write_file("sku,availability\n" + "".join(f"#{word},{word}\n" for word in words))
    assert read_item_columns(path, c.AVAILABLE) == {f"#{word}": value for word, value in words.items()}


def test_nested_variants_become_items(write_file):
    products = [{"title": "Tea", "tags": ["a", "b"], "variants": [{"sku": "T-1"}, {"sku": "T-2"}]}]
    items = read_item_columns(write_file(to_json(products), "i.jsonl"), c.TITLE, c.CATEGORIES)
    assert items == dict.fromkeys(("T-1", "T-2"), ("Tea", ["a", "b"]))


def test_an_error_in_a_list_of_items_has_its_line(write_file):
    records = [{"user": "u", "items": [{"sku": "a", "qty": "1"}, {"sku": "b", "qty": qty}]} for qty in ("1", "two")]
    assert "e.jsonl, line 2: items.qty 'two' is not a number" in get_error_message(
        write_file(to_json(records), "e.jsonl")
    )


def test_the_limit_on_repeated_values(write_file, monkeypatch):
    monkeypatch.setattr(nested, "MAX_EXPLODED_BYTES", 99)
    path = write_file(to_json([{"user": "u" * 10, "item": list(range(10))}]), "e.jsonl")
    assert "line 1: repeating user for each item exceeds the limit" in get_error_message(path)


@pytest.mark.parametrize("limit", ["MAX_CELLS", "MAX_WORKBOOK_BYTES"])
def test_the_limits_on_a_workbook(write_file, monkeypatch, limit):
    monkeypatch.setattr(excel, limit, 3)
    assert "over the limit of" in get_error_message(write_file(to_xlsx(A=[["user", "item"], [1, 1]]), "e.xlsx"))


@pytest.mark.parametrize("command", ["inspect", "train"])
def test_a_command_names_the_item_column_that_matches(write_file, run_command, tmp_path, command):
    events = write_file("user,item\n" + "".join(f"u{n % 5},{n % 7}\n" for n in range(35)))
    items = write_file("ID,SKU,Published,In stock?\n" + "".join(f"{n},s{n},1,1\n" for n in range(7)), "items.csv")
    arguments = ("train", "popular", "--out", tmp_path / "run") if command == "train" else (command,)
    arguments += ("--events", events, "--items", items)
    code, _, error = run_command(*arguments)
    assert code == 2
    assert "Its column 'ID' has 7 of them: to use it, --set columns.catalogue_id=ID" in error
    assert run_command(*arguments, "--set", "columns.catalogue_id=ID").code == 0
