"""Exports of shops, trackers and databases, each with its expected events or error."""

import json
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

from distrec.config.resolve import resolve_config
from distrec.data import sources
from distrec.data.schema import columns as c
from distrec.data.sources.split_reader import ITEMLESS, OUTSIDE, ROUNDED_ID
from tests.reading.cases import DAY, to_csv, to_json, write_files
from tests.reading.support import OPTIONAL, REQUIRED, build_log
from tests.reading.tables import TABLE_WRITERS, to_xlsx

START = 1_710_288_000  # 2024-03-13


@dataclass(frozen=True)
class ExportCase:
    # The files by name, or a function that writes the input to a directory and returns its URI.
    files: dict | Callable
    # Some columns of the usable rows, with times in seconds; or a part of the error message.
    expected: dict | str
    settings: dict = field(default_factory=dict)
    skipped: dict = field(default_factory=dict)

    def build_plan(self, directory):
        uri = self.files(directory) if callable(self.files) else write_files(directory, self.files)
        return sources.plan_events(uri, resolve_config("mabsrec", self.settings), REQUIRED, OPTIONAL)

    def assert_rows(self, rows):
        assert Counter(filter(None, (row[c.SKIPPED] for row in rows))) == self.skipped
        rows = sorted((row for row in rows if not row[c.SKIPPED]), key=lambda row: (row[c.FILE], row[c.ROW]))
        assert len({(row[c.FILE], row[c.ROW]) for row in rows}) == len(rows)
        for column, expected in self.expected.items():
            assert [row[column] / c.SECOND if column == c.TIME else row[column] for row in rows] == list(expected)


def format_time(seconds, pattern="%Y-%m-%dT%H:%M:%SZ"):
    return datetime.fromtimestamp(seconds, UTC).strftime(pattern)


def serialize_parquet(table, **options):
    pq.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def build_user_case(users, expected, **options):
    table = pa.table({c.USER: users, c.ITEM: ["i"] * len(users)})
    return ExportCase({"e.parquet": serialize_parquet(table, **options)}, expected)


def build_nested_cases(name, records, expected, **options):
    """The same records as JSON Lines and as Parquet."""
    parquet = serialize_parquet(pa.Table.from_struct_array(pa.array(records)))
    return {
        f"{name}-json": ExportCase({"e.jsonl": to_json(records)}, expected, **options),
        f"{name}-parquet": ExportCase({"e.parquet": parquet}, expected, **options),
    }


def build_table_case(table_format, suffix, expected):
    def write_table(directory):
        writer = TABLE_WRITERS[table_format](directory / "table", directory)
        for users in ("ab", "bc"):
            writer.append_rows(pa.table({c.USER: list(users), c.ITEM: ["x", "y"]}))
        writer.delete_user("a")
        return writer.root + suffix

    return ExportCase(write_table, expected)


# A page view, a view by a visitor, and an order of two items by a customer.
VISIT = {c.ITEM: ["p1", "p2", "p3"], c.TIME: [START + 1, START + 2, START + 2], c.ORDER: [None, "o1", "o1"]}
VISIT |= {c.USER: ["session:v", "u", "u"], c.QUANTITY: [None, 2, 1]}
ORDER_LINES = [("p2", 2), ("p3", 1)]
SEGMENT = [
    {"type": "page", "anonymousId": "v", "timestamp": format_time(START), "properties": {"path": "/"}},
    {
        **{"type": "track", "event": "Product Viewed", "anonymousId": "v", "timestamp": format_time(START + 1)},
        **{"userId": None, "sentAt": format_time(0), "properties": {"product_id": "p1", "sku": "other"}},
    },
    {
        **{"type": "track", "event": "Order Completed", "anonymousId": "v", "timestamp": format_time(START + 2)},
        "userId": "u",
        "properties": {"order_id": "o1", "products": [{"product_id": x, "quantity": n} for x, n in ORDER_LINES]},
    },
]
GA4 = [
    {"event_date": "20240313", "event_timestamp": str((START + n) * 10**6), "user_pseudo_id": "v"} | record
    for n, record in enumerate(
        [
            {"event_name": "page_view", "items": [], "event_params": [{"key": "a", "value": {"int_value": "1"}}]},
            {"event_name": "view_item", "items": [{"item_id": "p1"}], "ecommerce": {"transaction_id": "(not set)"}},
            {
                **{"event_name": "purchase", "user_id": "u", "ecommerce": {"transaction_id": "o1"}},
                "items": [{"item_id": x, "item_name": "Mug", "quantity": str(n)} for x, n in ORDER_LINES],
            },
        ]
    )
]
ACTION, PRODUCTS, TRANSACTION = (
    f"{kind}_com_snowplowanalytics_snowplow_ecommerce_{name}_1"
    for kind, name in (
        ("unstruct_event", "snowplow_ecommerce_action"),
        ("contexts", "product"),
        ("contexts", "transaction"),
    )
)
SNOWPLOW = [
    {"collector_tstamp": format_time(START + 9), "derived_tstamp": format_time(START + n), "domain_userid": "v"}
    | {"event": "unstruct", "event_name": "snowplow_ecommerce_action"}
    | record
    for n, record in enumerate(
        [
            {"event": "page_view", "event_name": "page_view"},
            {ACTION: {"type": "product_view"}, PRODUCTS: [{"id": "p1"}]},
            {
                **{"user_id": "u", ACTION: {"type": "transaction"}, TRANSACTION: [{"transaction_id": "o1"}]},
                PRODUCTS: [{"id": x, "quantity": n} for x, n in ORDER_LINES],
            },
        ]
    )
]
OTTO = [
    {"session": 7, "events": [{"aid": n, "ts": (START + n) * 1000, "type": "clicks"} for n in (3, 1)]},
    {"session": 8, "events": [{"aid": 2, "ts": START * 1000, "type": "orders"}]},
]
ORDER = {c.USER: ["a@example.com"] * 2, c.ITEM: ["p2", "p3"], c.TIME: [START] * 2, c.QUANTITY: [2, 1]}
WOOCOMMERCE_ORDER = {
    **{"id": 9, "order_key": "k", "customer_id": 0, "billing": {"email": "a@example.com"}, "transaction_id": ""},
    **{"date_created": "2024-03-13T02:00:00", "date_created_gmt": "2024-03-13T00:00:00"},
    "line_items": [{"id": 1, "product_id": 5, "sku": x, "quantity": n} for x, n in ORDER_LINES],
}
SHOPIFY_ORDER = {
    **{"name": "#9", "order_number": 9, "email": "a@example.com", "user_id": 3, "financial_status": "paid"},
    **{"created_at": "2024-03-13T02:00:00+02:00", "line_items": WOOCOMMERCE_ORDER["line_items"]},
    "customer": {"id": 4, "created_at": format_time(0)},
    "fulfillments": [{"order_id": 1, "created_at": format_time(START + DAY), "line_items": [{"sku": "p2"}]}],
}
SHOPIFY_ORDERS = """\
Name,Email,Paid at,Created at,Lineitem quantity,Lineitem name,Lineitem sku,Id
#9,a@example.com,2024-03-14 09:00:00 +0200,2024-03-13 02:00:00 +0200,2,Mug,p2,5.1E+12
#9,a@example.com,,2024-03-13 02:00:00 +0200,1,Cup,p3,
#9,a@example.com,,2024-03-13 02:00:00 +0200,1,Tip,,
"""
TRACKS = "user\tsong\titem\n" + "".join(f"u\t{song}\t{n}\n" for n, song in enumerate(["A", '"Road', "B", 'Mix 12"']))
SPARK_TEXTS = ['Sold as "dry", but wet', "C:\\dir", 'ends in \\ and "\nmore"']
SPARK = 'user,text,item\nu,"Sold as \\"dry\\", but wet",a\nu,C:\\dir,b\nu,"ends in \\\\ and \\"\nmore\\"",c\n'
NULL_USERS = "user_id,session_id,item_id\n" + "".join(f"{'{0}' if n % 2 else n},s{n},i\n" for n in range(24))
SESSION_USERS = {c.USER: [f"session:s{n}" if n % 2 else str(n) for n in range(24)]}
MONTH_STARTS = {"2024-01-01": 1_704_067_200, "2024-02-01": 1_706_745_600, "2024-03-01": 1_709_251_200}
DAYS = [start + n * DAY for start in MONTH_STARTS.values() for n in range(28)]
MONTHLY = {f"e_{name}.csv": build_log(c.TIME, DAYS[28 * n : 28 * n + 28]) for n, name in enumerate(MONTH_STARTS)}
EXPORTED_AFTERWARDS = dict(zip(("2024-02-01.csv", "2024-03-01.csv", "2024-04-01.csv"), MONTHLY.values(), strict=True))
JOINED = {c.TIME: [START + 58_500, START + 5]}
CLIENT_IDS = [f"1234567890.170000000{n}" for n in range(3)]
KEYS = [uuid.UUID(int=n) for n in (7, 2**127)]

EXPORT_CASES = {
    "literal-quotes": ExportCase({"e.tsv": TRACKS}, "line 3: a quoted value spans 3 lines that look like rows"),
    "literal-quotes-as-text": ExportCase({"e.tsv": TRACKS}, {c.ITEM: "0123"}, {"read.quotes": False}),
    "literal-quotes-as-value": ExportCase({"e.tsv": TRACKS}, {c.ITEM: "03"}, {"read.quotes": True}),
    "literal-quotes-csv": ExportCase({"e.csv": TRACKS.replace("\t", ",")}, "--set read.quotes=false"),
    "prose-with-commas": ExportCase({"e.csv": 'user,item,text\nu1,i1,"Hi\nyes, good, fine"\n'}, {c.ITEM: ["i1"]}),
    "backslash-escapes": ExportCase({"e.csv": SPARK}, {c.TEXT: SPARK_TEXTS, c.ITEM: "abc"}),
    "backslash-as-text": ExportCase({"e.csv": 'user,text,item\nu,"C:\\",a\nu,"D:\\",b\n'}, {c.TEXT: ["C:\\", "D:\\"]}),
    "backslash-escapes-late": ExportCase(
        {"e.csv": build_log(c.TEXT, ["a" * 9_000] * 30 + ['"5\\" screen"'])},
        "line 32: a quote is escaped with a backslash",
    ),
    "NULL-user": ExportCase({"e.csv": NULL_USERS.format("NULL")}, SESSION_USERS),
    "mysql-null-user": ExportCase({"e.csv": NULL_USERS.format("\\N")}, SESSION_USERS),
    "frequent-null-user": ExportCase({"e.csv": NULL_USERS.format("null")}, "'null' is far more frequent"),
    "null-as-missing": ExportCase({"e.csv": NULL_USERS.format("null")}, SESSION_USERS, {"read.null_ids": "missing"}),
    "NULL-as-id": ExportCase({"e.csv": build_log(c.USER, ["NULL"])}, {c.USER: ["NULL"]}, {"read.null_ids": "literal"}),
    "ga4-flat": ExportCase(
        {"e.csv": "event_name,user_id,user_pseudo_id,item_id\nview,,1.2,a\nview,u,1.3,b\nview,,1.2,(not set)\n"},
        {c.USER: ["session:1.2", "u"], c.ITEM: "ab"},
        skipped={ITEMLESS: 1},
    ),
    "monthly-since": ExportCase(MONTHLY, {c.TIME: DAYS[42:]}, {"data.since": "2024-02-15"}, {OUTSIDE: 14}),
    "monthly-window": ExportCase(MONTHLY, {c.TIME: DAYS[55:]}, {"data.window": 30}, {OUTSIDE: 55}),
    "monthly-named-afterwards": ExportCase(
        EXPORTED_AFTERWARDS, {c.TIME: DAYS[:42]}, {"data.until": "2024-02-14"}, {OUTSIDE: 14}
    ),
    "date-and-hhmmss": ExportCase(
        {"e.csv": "user,item,event_date,event_time\nu,a,20240313,161500\nu,b,20240313,5\n"}, JOINED
    ),
    "date-and-time": ExportCase(
        {"e.csv": "user,item,order_date,order_time\nu,a,2024-03-13,4:15 PM\nu,b,2024-03-13,00:00:05\n"}, JOINED
    ),
    "date-and-named-time": ExportCase(
        {"e.csv": "user,item,day,clock\nu,a,13.03.2024,16:15\nu,b,13.03.2024,0:00:05\n"},
        JOINED,
        {"columns.timestamp": "day", "columns.time_of_day": "clock"},
    ),
    "date-and-timestamp": ExportCase(
        {"e.csv": f"user,item,order_date,order_time\nu,a,2024-03-13,{START + 58_500}\nu,b,2024-03-13,{START + 5}\n"},
        JOINED,
    ),
    "date-and-invalid-time": ExportCase({"e.csv": "user,item,Date,Time\nu,a,2024-03-13,25:00\n"}, "'2024-03-13 25:00'"),
    "json-decimal-ids": ExportCase(
        {"e.jsonl": "".join(f'{{"user_id":{user},"item_id":1}}\n' for user in CLIENT_IDS)}, {c.USER: CLIENT_IDS}
    ),
    "float-client-ids": build_user_case(list(map(float, CLIENT_IDS)), "stored as a float"),
    "decimal-ids": build_user_case(pa.array(map(Decimal, "012"), pa.decimal128(38, 9)), {c.USER: "012"}),
    "binary-uuids": build_user_case([key.bytes for key in KEYS], {c.USER: list(map(str, KEYS))}),
    "few-rounded-ids": ExportCase(
        {"e.csv": build_log(c.USER, ["u"] * 99 + ["1.11E+24"])}, {c.USER: ["u"] * 99}, skipped={ROUNDED_ID: 1}
    ),
    # 3 GB once decoded.
    "long-ids": build_user_case(
        pa.DictionaryArray.from_arrays([0] * 3_000, ["a" * 10**6]),
        "longer than the limit of 2,048 bytes",
        store_schema=False,
        compression="zstd",
    ),
    "tiny-files": ExportCase(
        {f"action={'ab'[n % 2]}/{n}.csv": build_log(c.USER, [f"{n}.0" if n == 41 else n]) for n in range(70)},
        {c.USER: [*map(str, [*range(0, 70, 2), *range(1, 70, 2)])], c.EVENT_TYPE: "a" * 35 + "b" * 35},
    ),
    "tiny-file-with-error": ExportCase(
        {f"{n}.csv": build_log(c.RATING, [4, "good" if n == 41 else 5]) for n in range(70)}, "/41.csv, line 3: rating"
    ),
    "xlsx": ExportCase(
        {
            "e.xlsx": to_xlsx(
                Products=[["SKU", "Name"], ["007", "Mug"]],
                March=[
                    ["Orders"],
                    [],
                    ["Customer ID", "SKU", "Date", "Time"],
                    [7, "007", datetime(2024, 3, 13), time(16, 15)],
                ],
                April=[["Customer ID", "SKU", "Date", "Time"], [], ["1" * 19, 8, "2024-03-13", time(0, 0, 5)]],
            )
        },
        JOINED | {c.USER: ["7", "1" * 19], c.ITEM: ["007", "8"]},
    ),
    "xlsx-rounded-id": ExportCase({"e.xlsx": to_xlsx(A=[["user", "item"], [10**18 + 1, 1]])}, "sheet 'A', row 2"),
    "xlsx-two-candidates": ExportCase(
        {"e.xlsx": to_xlsx(A=[["user", "item"], [1, 1]], B=[["user", "sku"], [2, 2]])}, "--set read.sheet=B"
    ),
    "xlsx-named-sheet": ExportCase(
        {"e.xlsx": to_xlsx(A=[["user", "item"], [1, 1]], B=[["user", "sku"], [2, 2]])},
        {c.USER: "2"},
        {"read.sheet": "B"},
    ),
    **build_nested_cases(
        "segment", SEGMENT, VISIT | {c.EVENT_TYPE: ["product viewed"] + ["order completed"] * 2}, skipped={ITEMLESS: 1}
    ),
    "segment-orders-late": ExportCase(
        {"e.jsonl": to_json([SEGMENT[0] | {"name": "a" * 9_000}] * 30 + SEGMENT[1:])}, VISIT, skipped={ITEMLESS: 30}
    ),
    **build_nested_cases(
        "segment-without-anonymous-id",
        [
            {key: value for key, value in record.items() if key != "anonymousId"} | {"userId": "u", "messageId": "m"}
            for record in SEGMENT
        ],
        VISIT | {c.USER: "uuu"},
        skipped={ITEMLESS: 1},
    ),
    **build_nested_cases("ga4", GA4, VISIT | {c.EVENT_TYPE: ["view_item"] + ["purchase"] * 2}, skipped={ITEMLESS: 1}),
    **build_nested_cases(
        "snowplow", SNOWPLOW, VISIT | {c.EVENT_TYPE: ["product_view"] + ["transaction"] * 2}, skipped={ITEMLESS: 1}
    ),
    **build_nested_cases(
        "otto",
        OTTO,
        {
            c.USER: "778",
            c.ITEM: "312",
            c.TIME: [START + 3, START + 1, START],
            c.EVENT_TYPE: ["clicks"] * 2 + ["orders"],
        },
    ),
    **build_nested_cases(
        "lists-in-lists",
        [{"user": {"id": 1}, "orders": [{"ts": n, "lines": [{"sku": "a"}, {"sku": "b"}][:n]} for n in (1, 2)]}],
        {c.USER: "111", c.ITEM: "aab", c.TIME: [1, 2, 2]},
    ),
    **build_nested_cases(
        "named-list",
        [{"user": 1, "cart": {"contents": [5, 6]}}],
        {c.ITEM: "56"},
        settings={"columns.item_id": "cart.contents"},
    ),
    **build_nested_cases(
        "unknown-field",
        SEGMENT,
        "The closest is --set columns.item_id=properties.sku",
        settings={"columns.item_id": "properties.skus"},
    ),
    "shopify-orders": ExportCase({"e.csv": SHOPIFY_ORDERS}, ORDER | {c.ORDER: ["#9"] * 2}, skipped={ITEMLESS: 1}),
    "shopify-api": ExportCase({"e.json": json.dumps([SHOPIFY_ORDER])}, ORDER | {c.ORDER: ["#9"] * 2}),
    "shopify-api-response": ExportCase(
        {"e.json": json.dumps({"orders": [SHOPIFY_ORDER, SHOPIFY_ORDER | {"name": "#10", "email": ""}]})},
        {column: expected * 2 for column, expected in ORDER.items()}
        | {c.USER: ORDER[c.USER] + ["session:#10"] * 2, c.ORDER: ["#9", "#9", "#10", "#10"]},
    ),
    "woocommerce-rest": ExportCase({"e.json": json.dumps([WOOCOMMERCE_ORDER], indent=1)}, ORDER | {c.ORDER: "99"}),
    "woocommerce-row-per-item": ExportCase(
        {
            "e.csv": to_csv(
                [
                    {
                        "order_id": 9,
                        "order_date": "2024-03-13 00:00:00",
                        "customer_id": 0,
                        "billing_email": "a@example.com",
                    }
                    | {"item_id": 1, "item_product_id": 5, "item_sku": x, "item_quantity": n}
                    for x, n in ORDER_LINES
                ]
            )
        },
        ORDER | {c.ORDER: "99"},
    ),
    "woocommerce-advanced-export": ExportCase(
        {
            "e.csv": "Order Number,Order Date,Email (Billing),SKU,Item #,Quantity (- Refund)\n"
            + "".join(f"9,2024-03-13 00:00,a@example.com,{x},1,{n}\n" for x, n in ORDER_LINES)
        },
        ORDER | {c.ORDER: "99"},
    ),
    "woocommerce-advanced-export-two-quantities": ExportCase(
        {
            "e.csv": "Order Number,Order Date,Email (Billing),SKU,Quantity (- Refund),Quantity\n"
            + "".join(f"9,2024-03-13 00:00,a@example.com,{x},1,{n}\n" for x, n in ORDER_LINES)
        },
        ORDER,
    ),
    "better-item-column": ExportCase(
        {"e.csv": "user,sku,variant_id\nu,,a\nu,,b\nu,s,c\n"}, "--set columns.item_id=variant_id"
    ),
    "better-time-column": ExportCase(
        {"e.csv": "user,item,date,paid_at\nu,i,,2024-03-13\n"}, "--set columns.timestamp=paid_at"
    ),
    "delta": build_table_case("delta", "", {c.USER: "bcb", c.ITEM: "xyy"}),
    "delta-glob": build_table_case("delta", "/*.parquet", "include deleted rows: give the table's root"),
    "iceberg": build_table_case("iceberg", "", {c.USER: "bcb", c.ITEM: "xyy"}),
    "iceberg-data-directory": build_table_case("iceberg", "/data", "include deleted rows: give the table's root"),
    "iceberg-parent-directory": build_table_case("iceberg", "/..", "include deleted rows: give its root"),
}
