"""The layouts of known data sets and exports."""

from dataclasses import dataclass

from distrec.data.schema import columns as c

# Candidate category separators, in order of precedence.
SEPARATORS = "|;>,"


@dataclass(frozen=True)
class CsvDialect:
    """A delimited format that is identified by a pattern for its first line."""

    first_line: str
    delimiter: str
    names: tuple[str, ...] = ()  # Empty where the first line is a header.
    encoding: str = "utf-8"
    quotes: bool = False
    flags: tuple[str, ...] = ()  # Further columns, of 0 and 1: one for each category.
    separators: str = SEPARATORS


_ASIN = r"(B[0-9A-Z]{9}|\d{9}[\dX])"
_REVIEWER = r"A[0-9A-Z]{5,}"
_RATINGS = (c.USER, c.ITEM, c.RATING, c.TIME)
_MOVIES = (c.ITEM, c.TITLE, c.CATEGORIES)
_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)

DIALECTS = {
    "Amazon 2014 ratings": CsvDialect(rf"{_REVIEWER},\w{{10}},[\d.]+,\d+", ",", _RATINGS),
    "Amazon 2018 ratings": CsvDialect(rf"{_ASIN},{_REVIEWER},[\d.]+,\d+", ",", (c.ITEM, c.USER, c.RATING, c.TIME)),
    "MovieLens u.data": CsvDialect(r"\d+\t\d+\t[1-5]\t\d{9,10}", "\t", _RATINGS),
    "MovieLens u.item": CsvDialect(
        r"\d+(\|[^|]*){4}(\|[01]){19}", "|", (c.ITEM, c.TITLE, c.RELEASED, "video", "url"), "latin-1", flags=_GENRES
    ),
    "MovieLens ratings.dat": CsvDialect(r"\d+::\d+::[\d.]+::\d+", "::", _RATINGS),
    "MovieLens 10M movies.dat": CsvDialect(r"1::Toy Story \(1995\)::Adventure\|.*", "::", _MOVIES),
    "MovieLens 1M movies.dat": CsvDialect(r"\d+::((?!::).)+::((?!::).)*", "::", _MOVIES, "latin-1"),
    "RecBole": CsvDialect(r"(\w+:(token|float)(_seq)?(\t|$))+", "\t", separators="|, "),
}


@dataclass(frozen=True)
class Layout:
    """An export that is identified by having all of the columns `marks`.

    Names match in any letter case, and without a version suffix such as `_1_0_2`. Where `columns` gives several names,
    separated by `|`, each row takes the first that has a value. Other columns are found by their aliases.
    """

    marks: tuple[str, ...]
    columns: dict[str, str]
    has_itemless_rows: bool = False
    category_separators: tuple[str, ...] = ()
    # Names that mean something else in this export. Otherwise a column's own name takes precedence over `columns`.
    misleading_names: tuple[str, ...] = ()
    # Whether a numeric item id may have a leading apostrophe, which makes a spreadsheet keep it as text.
    has_escaped_item_ids: bool = False


_SNOWPLOW = "com_snowplowanalytics_snowplow_ecommerce"
_SEGMENT = {
    c.ITEM: "properties.products.product_id|properties.product_id",
    c.ORDER: "properties.order_id",
    c.QUANTITY: "properties.products.quantity|properties.quantity",
}
_SHOPIFY_API_ORDERS = {c.USER: "email", c.SESSION: "name", c.ITEM: "line_items.sku", c.ORDER: "name"}


def _build_shopify_product_layout(handle: str, sku: str, quantity: str, policy: str, tracker: str) -> Layout:
    """The parameters are the column names that differ between Shopify's product templates."""
    return Layout(
        (handle, sku),
        {
            c.ITEM: sku,
            c.PARENT: handle,
            c.TITLE: "Title",
            c.BRAND: "Vendor",
            c.CATEGORIES: "Product Category|Type",
            c.PUBLISHED: "Status|Published|Published on online store",
            c.AVAILABLE: quantity,
            c.STOCK_POLICY: policy,
            c.STOCK_TRACKER: tracker,
        },
        has_itemless_rows=True,
        category_separators=(">",),
        has_escaped_item_ids=True,
    )


KNOWN_LAYOUTS = {
    "Amazon 2014 and 2018 reviews": Layout(("reviewerID", "asin"), {c.TIME: "unixReviewTime", c.RATING: "overall"}),
    "Amazon 2023 reviews": Layout(("parent_asin", "asin"), {c.ITEM: "parent_asin", c.HEADLINE: "title"}),
    "Amazon 2023 items": Layout(("parent_asin", "store"), {c.BRAND: "store"}),
    "Yelp businesses": Layout(("business_id", "is_open"), {c.AVAILABLE: "is_open"}),
    "RecBole items": Layout(("class:token_seq",), {c.CATEGORIES: "class:token_seq"}),
    "OTTO sessions": Layout(("session", "events.aid"), {c.ITEM: "events.aid", c.EVENT_TYPE: "events.type"}),
    "OTTO rows": Layout(("session", "aid"), {c.ITEM: "aid", c.EVENT_TYPE: "type"}),
    "Segment": Layout(("anonymousId", "type"), _SEGMENT, has_itemless_rows=True),
    # `anonymousId` is optional in a call that has `userId`.
    "Segment, identified users": Layout(("messageId", "userId", "type"), _SEGMENT, has_itemless_rows=True),
    "GA4": Layout(
        ("user_pseudo_id", "event_name"),
        {c.ITEM: "items.item_id", c.ORDER: "ecommerce.transaction_id"},
        has_itemless_rows=True,
    ),
    "Snowplow": Layout(
        ("collector_tstamp",),
        {
            c.SESSION: "domain_userid|network_userid",
            c.ITEM: f"contexts_{_SNOWPLOW}_product.id|ti_sku",
            c.TIME: "derived_tstamp|collector_tstamp",
            c.EVENT_TYPE: f"unstruct_event_{_SNOWPLOW}_snowplow_ecommerce_action.type|event_name|event",
            c.ORDER: f"contexts_{_SNOWPLOW}_transaction.transaction_id|ti_orderid",
            c.QUANTITY: f"contexts_{_SNOWPLOW}_product.quantity|ti_quantity",
        },
        has_itemless_rows=True,
    ),
    "Shopify orders": Layout(
        ("Lineitem sku", "Created at"),
        {c.USER: "Email", c.SESSION: "Name", c.ITEM: "Lineitem sku", c.ORDER: "Name", c.QUANTITY: "Lineitem quantity"},
        has_itemless_rows=True,
        has_escaped_item_ids=True,
    ),
    "Shopify orders, Admin API": Layout(
        ("financial_status", "line_items.sku"), _SHOPIFY_API_ORDERS, misleading_names=("user_id",)
    ),
    "Shopify orders, Admin API response": Layout(
        ("orders.financial_status", "orders.line_items.sku"),
        {column: f"orders.{name}" for column, name in _SHOPIFY_API_ORDERS.items()},
    ),
    "Shopify products": _build_shopify_product_layout(
        "Handle", "Variant SKU", "Variant Inventory Qty", "Variant Inventory Policy", "Variant Inventory Tracker"
    ),
    "Shopify products, newer template": _build_shopify_product_layout(
        "URL handle", "SKU", "Inventory quantity", "Continue selling when out of stock", "Inventory tracker"
    ),
    # Guests all have the customer id 0, so the email identifies the customer.
    "WooCommerce orders, REST API": Layout(
        ("order_key", "line_items.sku"),
        {c.USER: "billing.email", c.ITEM: "line_items.sku", c.TIME: "date_created_gmt", c.ORDER: "id"},
    ),
    "WooCommerce orders, one row per item": Layout(
        ("billing_email", "item_sku"),
        {c.USER: "billing_email", c.ITEM: "item_sku"},
        has_itemless_rows=True,
        misleading_names=("item_id",),
    ),
    "WooCommerce orders, Advanced Order Export": Layout(
        ("Order Number", "Email (Billing)"),
        {c.USER: "Email (Billing)", c.ITEM: "SKU", c.QUANTITY: "Quantity|Quantity (- Refund)"},
        has_itemless_rows=True,
    ),
    "WooCommerce products": Layout(
        ("SKU", "In stock?", "Published"),
        {c.PRODUCT: "ID", c.PARENT: "Parent", c.PUBLISHED: "Published", c.BRAND: "Brands"},
        has_itemless_rows=True,
        category_separators=(",", ">"),
    ),
}

NO_CATEGORY = {"", "(no genres listed)"}
