"""Input formats, each with its expected rows.

`EVENT_CASES[name].write_input(directory)` returns the URI of the input, and `.write_reference(directory)` that of the
same rows as plain Parquet. `.reading` has the settings for the input. `ITEM_CASES` is the same for item files.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrec.config.reading import ReaderConfig

DAY = 86_400
REVIEWS = ("Good, and cheap", 'A 5" screen; très bien', "Broke\nafter a week", "NA")
# From 3 March 2021, so that the first dates could have the day or the month first, and later ones could not.
EVENTS = [
    {
        "user_id": str(1 + n % 4),
        "item_id": str(10 + n * 3 % 7),
        "rating": 1 + n % 8 / 2,
        "timestamp": 1_614_729_600 + n * (DAY + 3_661),
        "text": REVIEWS[n % 4],
    }
    for n in range(24)
]


def map_columns(rows, **changes):
    """The rows with a function applied to each named column; None leaves the column out."""
    keep = lambda value: value  # noqa: E731
    return [{k: changes.get(k, keep)(v) for k, v in row.items() if changes.get(k, keep) is not None} for row in rows]


def rename_columns(rows, *names):
    return [dict(zip(names, row.values(), strict=True)) for row in rows]


RATINGS = map_columns(EVENTS, text=None)
DAILY = map_columns(RATINGS, timestamp=lambda t: t // DAY * DAY)
STARS = map_columns(RATINGS, rating=int)
AMAZON = map_columns(EVENTS, user_id=lambda u: f"A{u}XQ7RN2MBK4Z", item_id=lambda i: f"B00ZZZZZ{i}")
HEADLINED = map_columns(AMAZON, text=lambda text: f"ok\n{text}")
AMAZON_RATINGS = map_columns(AMAZON, text=None)
TYPED = [row | {"event_type": "view" if n < 12 else "purchase"} for n, row in enumerate(RATINGS)]


def to_csv(rows, header=True, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def to_json(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def to_parquet(rows, **types):
    table = pa.Table.from_pylist(rows)
    sink = io.BytesIO()
    table = pa.table({name: table[name].cast(types.get(name, table[name].type), safe=False) for name in rows[0]})
    pq.write_table(table, sink, row_group_size=5)
    return sink.getvalue()


def join_rows(rows, between):
    return "".join(between.join(map(str, row.values())) + "\n" for row in rows)


def to_zip(data):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("events.csv", data)
    return sink.getvalue()


def write_files(directory, files):
    """Write files by relative name. Gives the URI of the only one, or else of the directory."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path if len(files) == 1 else directory)


@dataclass(frozen=True)
class InputCase:
    rows: list[dict]
    files: dict[str, str | bytes]
    reading: ReaderConfig = field(default_factory=ReaderConfig)

    def write_input(self, directory):
        return write_files(Path(directory, "case"), self.files)

    def write_reference(self, directory):
        return write_files(Path(directory, "reference"), {"clean.parquet": to_parquet(self.rows)})


def build_named_case(*names):
    return InputCase(EVENTS, {"e.csv": to_csv(rename_columns(EVENTS, *names))})


def build_time_case(format_value: str | Callable, rows=RATINGS, **read):
    if isinstance(format_value, str):
        return build_time_case(lambda t: datetime.fromtimestamp(t, UTC).strftime(format_value), rows, **read)
    return InputCase(rows, {"e.csv": to_csv(map_columns(rows, timestamp=format_value))}, ReaderConfig(read=read))


def format_with_offset(seconds):
    return datetime.fromtimestamp(seconds, timezone(timedelta(minutes=(0, 330, -480)[seconds % 3]))).isoformat()


def build_timestamp_case(kind, per_second, rows=RATINGS):
    counts = map_columns(rows, timestamp=lambda t: t * per_second)
    return InputCase(rows, {"e.parquet": to_parquet(counts, timestamp=kind)})


CSV = to_csv(EVENTS)
PLAIN = to_csv(RATINGS)
LINES = PLAIN.splitlines(keepends=True)
COMMAS = map_columns(EVENTS, rating=lambda r: str(r).replace(".", ","))

EVENT_CASES = {
    "csv": InputCase(EVENTS, {"e.csv": CSV}),
    "tsv": InputCase(EVENTS, {"e.tsv": to_csv(EVENTS, delimiter="\t")}),
    "pipes": InputCase(EVENTS, {"e.txt": to_csv(EVENTS, delimiter="|")}),
    "json-lines": InputCase(EVENTS, {"e.jsonl": to_json(EVENTS)}),
    "json-array": InputCase(EVENTS, {"e.json": json.dumps(EVENTS, indent=2)}),
    "json-array-fence": InputCase(EVENTS, {"e.json": f"```json\n{json.dumps(EVENTS, indent=2)}\n```\n"}),
    "json-blank-lines": InputCase(EVENTS, {"e.jsonl": "\ufeff" + to_json(EVENTS).replace("}\n", "}\r\n\r\n")}),
    "json-fence": InputCase(EVENTS, {"e.jsonl": f"```json\n{to_json(EVENTS)}```\n"}),
    "json-mixed-types": InputCase(
        EVENTS,
        {
            "e.jsonl": to_json(
                EVENTS[:8] + map_columns(EVENTS[8:16], user_id=int) + map_columns(EVENTS[16:], item_id=float)
            )
        },
    ),
    "gzip": InputCase(EVENTS, {"e.csv.gz": gzip.compress(CSV[:99].encode()) + gzip.compress(CSV[99:].encode())}),
    "bzip2": InputCase(EVENTS, {"e.jsonl.bz2": bz2.compress(to_json(EVENTS).encode())}),
    "xz": InputCase(EVENTS, {"e.csv.xz": lzma.compress(CSV.encode())}),
    "zstd": InputCase(EVENTS, {"e.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True)}),
    "lz4": InputCase(EVENTS, {"e.csv.lz4": pa.compress(CSV.encode(), "lz4", asbytes=True)}),
    "zip": InputCase(EVENTS, {"e.zip": to_zip(CSV)}),
    "spark-directory": InputCase(
        EVENTS,
        {
            "part-2.snappy.parquet": to_parquet(EVENTS[:9]),
            "part-10": to_parquet(EVENTS[9:]),
            "part-11.csv": "",
            "_SUCCESS": "",
            ".part-2.snappy.parquet.crc": b"\xff\x00",
            "_temporary/0/part-3.parquet": to_parquet(EVENTS),
        },
    ),
    "hive-partitions": InputCase(
        TYPED,
        {
            "date=2021-03-01/event_type=view/0.parquet": to_parquet(RATINGS[:12]),
            "date=2021-03-02/event_type=purchase/0.parquet": to_parquet(RATINGS[12:]),
        },
    ),
    "files-that-differ": InputCase(
        EVENTS,
        {
            "a.parquet": to_parquet(EVENTS[:6], user_id=pa.int32(), item_id=pa.float64(), rating=pa.float32()),
            "b.parquet": to_parquet([dict(reversed(r.items())) for r in EVENTS[6:12]], timestamp=pa.timestamp("s")),
            "c.parquet": to_parquet(map_columns(EVENTS[12:18], user_id=Decimal, item_id=lambda i: Decimal(f"{i}.00"))),
            "d.csv": to_csv(map_columns(EVENTS[18:], timestamp=lambda t: t * 1000)),
        },
    ),
    "parquet-dictionary": InputCase(
        EVENTS, {"e.pq": to_parquet(EVENTS, user_id=pa.dictionary(pa.int32(), pa.string()))}
    ),
    "amazon-2014": InputCase(
        HEADLINED,
        {
            "reviews.json": to_json(
                row | {"reviewTime": "03 4, 2021", "summary": "ok", "helpful": [0, 0]}
                for row in rename_columns(AMAZON, "reviewerID", "asin", "overall", "unixReviewTime", "reviewText")
            )
        },
    ),
    "amazon-2023": InputCase(
        HEADLINED,
        {
            "reviews.jsonl": to_json(
                {"asin": "B0VARIANT1", "title": "ok", "images": []} | row
                for row in rename_columns(
                    map_columns(AMAZON, timestamp=lambda t: t * 1000),
                    *("user_id", "parent_asin", "rating", "timestamp", "text"),
                )
            )
        },
    ),
    "amazon-2014-ratings": InputCase(AMAZON_RATINGS, {"r.csv": join_rows(AMAZON_RATINGS, ",")}),
    "amazon-2018-ratings": InputCase(
        AMAZON_RATINGS, {"r.csv": join_rows([{"item_id": None} | row for row in AMAZON_RATINGS], ",")}
    ),
    "yelp": InputCase(
        EVENTS,
        {
            "review.json": to_json(
                {"review_id": "r", "useful": 0} | row
                for row in rename_columns(
                    map_columns(EVENTS, timestamp=lambda t: f"{datetime.fromtimestamp(t, UTC):%Y-%m-%d %H:%M:%S}"),
                    *("user_id", "business_id", "stars", "date", "text"),
                )
            )
        },
    ),
    "movielens-csv": InputCase(
        RATINGS, {"r.csv": to_csv(rename_columns(RATINGS, "userId", "movieId", "rating", "timestamp"))}
    ),
    "movielens-dat": InputCase(RATINGS, {"ratings.dat": join_rows(RATINGS, "::")}),
    "movielens-u-data": InputCase(STARS, {"u.data": join_rows(STARS, "\t")}),
    "recbole": InputCase(
        RATINGS, {"x.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + join_rows(RATINGS, "\t")}
    ),
    "spaced-names": build_named_case(" User ID", "Item-ID ", "RATING", "Timestamp (UTC)", "Review Text"),
    "shop-names": build_named_case("customer_id", "sku", "Stars", "created_at", "review"),
    "given-names": InputCase(
        EVENTS,
        build_named_case("user_id", "item_id", "note", "when", "text").files,
        ReaderConfig(columns={"rating": "note", "timestamp": "when"}),
    ),
    "given-header": InputCase(
        EVENTS, {"e.csv": to_csv(EVENTS, header=False)}, ReaderConfig(read={"header": ",".join(EVENTS[0])})
    ),
    "sessions-only": build_named_case("session_id", "product_id", "rating", "ts", "text"),
    "bom-crlf": InputCase(EVENTS, {"e.csv": "\ufeff" + CSV.replace("\n", "\r\n")}),
    "cr": InputCase(EVENTS, {"e.csv": CSV.replace("\n", "\r")}),
    "no-final-newline": InputCase(RATINGS, {"e.csv": PLAIN.rstrip()}),
    "utf-16": InputCase(EVENTS, {"e.txt": CSV.encode("utf-16")}, ReaderConfig(read={"encoding": "utf-16"})),
    "cp1252": InputCase(
        EVENTS, {"e.csv.gz": gzip.compress(CSV.encode("cp1252"))}, ReaderConfig(read={"encoding": "cp1252"})
    ),
    "decimal-commas": InputCase(EVENTS, {"e.csv": "sep=;\n" + to_csv(COMMAS, delimiter=";")}),
    "blank-rows": InputCase(RATINGS, {"e.csv": "\n" + "".join([*LINES[:5], "\n,,,\n  \n", *LINES[5:], "\n\n"])}),
    "title-above": InputCase(EVENTS, {"e.csv": 'Ratings, "all" shops\nDate,2021-04-01\n,,,,\n' + CSV}),
    "markdown-fence": InputCase(EVENTS, {"e.csv": f"```csv\n{CSV}```\n"}),
    "sql-client": InputCase(
        RATINGS, {"e.txt": LINES[0] + "---,--,---,---\n" + "".join(LINES[1:]) + "\n(24 rows affected)\n"}
    ),
    "markdown-table": InputCase(
        RATINGS,
        {"e.md": "".join(f"| {row[:-1].replace(',', ' | ')} |\n" for row in [LINES[0], ":--,--:\n", *LINES[1:]])},
    ),
    "parquet-named-gz": InputCase(EVENTS, {"e.parquet.gz": to_parquet(EVENTS)}),
    "spaces": InputCase(RATINGS, {"e.csv": PLAIN.replace(",", " , ").replace("\n", " \n")}),
    "space-before-quote": InputCase(EVENTS, {"e.csv": to_csv(EVENTS, quoting=csv.QUOTE_ALL).replace('","', '", "')}),
    "all-quoted": InputCase(EVENTS, {"e.csv": to_csv(EVENTS, quoting=csv.QUOTE_ALL)}),
    "trailing-delimiter": InputCase(RATINGS, {"e.csv": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n")}),
    "joined-files": InputCase(EVENTS, {"e.csv": to_csv(EVENTS[:9]) + to_csv(EVENTS[9:])}),
    "float-ids": InputCase(
        EVENTS, {"e.csv": to_csv(map_columns(EVENTS, user_id=float, item_id=float, timestamp=float))}
    ),
    "milliseconds": build_time_case(lambda t: t * 10**3),
    "grouped-digits": build_time_case(lambda t: f"{t:,}"),
    "microseconds": build_time_case(lambda t: t * 10**6),
    "nanoseconds": build_time_case(lambda t: t * 10**9),
    "iso": build_time_case("%Y-%m-%dT%H:%M:%S"),
    "iso-z": build_time_case("%Y-%m-%dT%H:%M:%S.000Z"),
    "iso-offsets": build_time_case(format_with_offset),
    "iso-some-offsets": build_time_case(lambda t: format_with_offset(t).removesuffix("+00:00")),
    "bigquery": build_time_case("%Y-%m-%d %H:%M:%S.000000 UTC"),
    "day-first": build_time_case("%d/%m/%Y %H:%M:%S"),
    "month-first": build_time_case("%-m/%-d/%y %-I:%M:%S %p"),
    "dotted": build_time_case("%d.%m.%Y", DAILY),
    "year-slashes": build_time_case("%Y/%m/%d", DAILY),
    "month-name": build_time_case("%B %-d, %Y", DAILY),
    "oracle": build_time_case("%d-%b-%y", DAILY),
    "mail": build_time_case("%a, %d %b %Y %H:%M:%S GMT"),
    "ctime": build_time_case("%a %b %d %H:%M:%S +0000 %Y"),
    "web-log": build_time_case("%d/%b/%Y:%H:%M:%S +0000"),
    "date-digits": build_time_case("%Y%m%d", DAILY),
    "time-digits": build_time_case("%Y%m%d%H%M%S"),
    "given-format": build_time_case("%Hh%Mm%S %Y_%j", time_format="%Hh%Mm%S %Y_%j"),
    "given-order": build_time_case("%d/%m/%Y %H:%M:%S", RATINGS[:8], time_format="%d/%m/%Y"),
    "spreadsheet-days": build_time_case(lambda t: t // DAY + 25_569, DAILY, time_unit="days"),
    "parquet-milliseconds": build_timestamp_case(pa.timestamp("ms"), 10**3),
    "parquet-zone": build_timestamp_case(pa.timestamp("us", "Asia/Tokyo"), 10**6),
    "parquet-dates": build_timestamp_case(pa.date64(), 10**3, DAILY),
}

ITEMS = [
    {"item_id": "10", "title": "Café (1995)", "categories": ["Comedy", "Film-Noir"]},
    {"item_id": "11", "title": '"Heat", The', "categories": ["Action"]},
    {"item_id": "12", "title": "Untagged", "categories": []},
]
BRANDED = [row | {"brand": "Acme"} for row in ITEMS]
GENRE_FLAGS = {"10": {5, 10}, "11": {1}, "12": set()}


def build_category_case(format_value):
    return InputCase(ITEMS, {"i.csv": to_csv(map_columns(ITEMS, categories=format_value))})


ITEM_CASES = {
    "bars": build_category_case("|".join),
    "commas": build_category_case(", ".join),
    "semicolons": build_category_case(";".join),
    "path": build_category_case(" > ".join),
    "json-list": build_category_case(json.dumps),
    "python-list": build_category_case(repr),
    "numpy-list": build_category_case(lambda names: repr(names).replace(",", "")),
    "postgres-array": build_category_case(lambda names: "{" + ",".join(names) + "}"),
    "markdown-fence": InputCase(ITEMS, {"i.csv": f"```csv\n{to_csv(map_columns(ITEMS, categories='|'.join))}```\n"}),
    "row-per-category": InputCase(
        ITEMS, {"i.csv": to_csv([row | {"categories": name} for row in ITEMS for name in row["categories"] or [""]])}
    ),
    "id-and-name": InputCase(
        ITEMS, {"i.jsonl": to_json(rename_columns(map_columns(ITEMS, item_id=int), "id", "name", "tags"))}
    ),
    "movielens-csv": InputCase(
        ITEMS,
        {
            "movies.csv": to_csv(
                rename_columns(
                    map_columns(ITEMS, categories=lambda names: "|".join(names) or "(no genres listed)"),
                    *("movieId", "title", "genres"),
                )
            )
        },
    ),
    "movielens-dat": InputCase(
        ITEMS, {"movies.dat": join_rows(map_columns(ITEMS, categories="|".join), "::").encode("latin-1")}
    ),
    "movielens-u-item": InputCase(
        [row | {"released": 788_918_400} for row in ITEMS],
        {
            "u.item": "".join(
                f"{row['item_id']}|{row['title']}|01-Jan-1995||url"
                + "".join(f"|{int(n in GENRE_FLAGS[row['item_id']])}" for n in range(19))
                + "\n"
                for row in ITEMS
            ).encode("latin-1")
        },
    ),
    "recbole": InputCase(
        [row | {"released": 788_918_400} for row in ITEMS],
        {
            "x.item": "item_id:token\tmovie_title:token_seq\tclass:token_seq\trelease_year:token\n"
            + join_rows([row | {"year": 1995} for row in map_columns(ITEMS, categories=" ".join)], "\t")
        },
    ),
    "amazon-2014": InputCase(
        BRANDED,
        {
            "meta.json": "".join(
                f"{row!r}\n"
                for row in rename_columns(
                    map_columns(BRANDED, categories=lambda names: [names, names[:1]]),
                    "asin",
                    "title",
                    "categories",
                    "brand",
                )
            )
        },
    ),
    "amazon-2018": InputCase(
        BRANDED, {"meta.json": to_json(rename_columns(BRANDED + BRANDED[:1], "asin", "title", "category", "brand"))}
    ),
    "amazon-2023": InputCase(
        BRANDED, {"meta.jsonl": to_json(rename_columns(BRANDED, "parent_asin", "title", "categories", "store"))}
    ),
    "yelp": InputCase(
        [row | {"available": row["item_id"] != "11"} for row in ITEMS],
        {
            "business.json": to_json(
                row | {"is_open": int(row["business_id"] != "11")}
                for row in rename_columns(
                    map_columns(ITEMS, categories=lambda names: ", ".join(names) or None),
                    "business_id",
                    "name",
                    "categories",
                )
            )
        },
    ),
}
