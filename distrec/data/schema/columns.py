"""Column names, and the Arrow types that every stage after reading can rely on."""

import pyarrow as pa

USER = "user_id"
SESSION = "session_id"
ITEM = "item_id"
TIME = "timestamp"
TIME_OF_DAY = "time_of_day"
EVENT_TYPE = "event_type"
RATING = "rating"
TEXT = "text"
HEADLINE = "headline"
PROPENSITY = "propensity"
ORDER = "order_id"
QUANTITY = "quantity"

CATEGORIES = "categories"
BRAND = "brand"
TITLE = "title"
AVAILABLE = "available"
RELEASED = "released"

ID_COLUMNS = (USER, SESSION, ITEM, ORDER)

# Columns of shops' product exports, which are merged into those above. Only a layout maps them.
PRODUCT = "product_key"  # What the PARENT of a variant refers to.
PARENT = "parent_key"
PUBLISHED = "published"
STOCK_POLICY = "stock_policy"
STOCK_TRACKER = "stock_tracker"
VARIANT_COLUMNS = (PRODUCT, PARENT, PUBLISHED, STOCK_POLICY, STOCK_TRACKER)

# Where a row came from: the file's index in the read plan, and its line or row number in that file, from 1.
FILE = "file"
ROW = "row"
# Null for a usable row, else why it is left out.
SKIPPED = "skipped"

RANK = "rank"
SCORE = "score"
PREDICTION = "prediction"
COLD = "cold"

# Times are nanoseconds since 1970-01-01 UTC.
SECOND = 1_000_000_000
DAY = 86_400 * SECOND

TYPES: dict[str, pa.DataType] = {
    USER: pa.string(),
    ITEM: pa.string(),
    TIME: pa.int64(),
    EVENT_TYPE: pa.string(),
    RATING: pa.float64(),
    TEXT: pa.string(),
    PROPENSITY: pa.float64(),
    ORDER: pa.string(),
    QUANTITY: pa.float64(),
    CATEGORIES: pa.list_(pa.string()),
    BRAND: pa.string(),
    TITLE: pa.string(),
    AVAILABLE: pa.bool_(),
    RELEASED: pa.int64(),
    **dict.fromkeys((PRODUCT, PARENT, STOCK_POLICY, STOCK_TRACKER), pa.string()),
    PUBLISHED: pa.bool_(),
    FILE: pa.int32(),
    ROW: pa.int64(),
    SKIPPED: pa.string(),
}
