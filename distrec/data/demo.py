"""Synthetic demo data: interactions with popularity, preference and sequence effects, and reviews."""

import numpy as np
import pyarrow as pa

from distrec.data.schema.columns import BRAND, CATEGORIES, ITEM, RATING, RELEASED, TEXT, TIME, TITLE, USER
from distrec.data.simulate import RatingSimulator, SimulationConfig

DEPARTMENTS = {
    "Coffee": ("Grinder", "Kettle", "Filter Papers", "Espresso Beans", "Milk Jug"),
    "Camping": ("Tent", "Sleeping Bag", "Stove", "Head Torch", "Camp Chair"),
    "Painting": ("Easel", "Canvas", "Brush Set", "Oil Colours", "Varnish"),
    "Cycling": ("Helmet", "Bike Lock", "Lamp Set", "Floor Pump", "Chain Oil"),
    "Baking": ("Mixing Bowl", "Scales", "Loaf Tin", "Rye Flour", "Bread Knife"),
    "Garden": ("Trowel", "Seed Tray", "Compost", "Watering Can", "Shears"),
    "Guitar": ("Tuner", "Strings", "Capo", "Cable", "Delay Pedal"),
    "Running": ("Trainers", "Socks", "Flask", "Rain Jacket", "Foam Roller"),
}
BRANDS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Rowan", "Willow")
PRODUCTS = [(name, brand, product) for name, range_ in DEPARTMENTS.items() for brand in BRANDS for product in range_]
PRODUCTS_PER_LINE = 5
# Probabilities that the next item follows the previous one or the user's preference; otherwise it is popular.
SEQUENCE_PROBABILITY, PREFERENCE_PROBABILITY = 0.45, 0.35
START_TIME = 1_704_067_200


def generate_interactions(user_count: int = 2000, seed: int = 0) -> tuple[pa.Table, pa.Table]:
    """Events and items. Within a department and brand, each product tends to be bought after the one before."""
    random = np.random.default_rng(seed)
    shape = (len(DEPARTMENTS), len(BRANDS), PRODUCTS_PER_LINE)
    item_count = np.prod(shape)
    popularity = 1 / random.permutation(np.arange(3, item_count + 3))
    preferred_departments = random.integers(len(DEPARTMENTS), size=(user_count, 2))
    lengths = np.minimum(4 + random.geometric(0.15, user_count), 40)

    item_indices = np.empty((user_count, lengths.max()), np.int64)
    for step in range(lengths.max()):
        popular = random.choice(item_count, user_count, p=popularity / popularity.sum())
        department = preferred_departments[np.arange(user_count), random.integers(2, size=user_count)]
        personal = department * (item_count // shape[0]) + random.integers(item_count // shape[0], size=user_count)
        previous = item_indices[:, step - 1] if step else personal
        following = previous - previous % PRODUCTS_PER_LINE + (previous + 1) % PRODUCTS_PER_LINE
        draw = random.random(user_count)
        item_indices[:, step] = np.select(
            [draw < SEQUENCE_PROBABILITY, draw < SEQUENCE_PROBABILITY + PREFERENCE_PROBABILITY],
            [following, personal],
            popular,
        )
    times = (
        START_TIME
        + random.integers(200 * 86_400, size=(user_count, 1))
        + random.integers(60, 7 * 86_400, item_indices.shape).cumsum(1)
    )
    earlier = np.tri(item_indices.shape[1], k=-1, dtype=bool)
    repeated = ((item_indices[:, :, None] == item_indices[:, None, :]) & earlier).any(axis=2)
    user, position = np.nonzero((np.arange(item_indices.shape[1]) < lengths[:, None]) & ~repeated)

    item_ids = np.char.add("sku-", (1000 + random.permutation(item_count)).astype(str))
    events = {
        USER: np.char.add("user-", (user + 1).astype(str)),
        ITEM: item_ids[item_indices[user, position]],
        TIME: times[user, position],
    }
    item_metadata = {
        ITEM: item_ids,
        TITLE: [f"{brand} {product}" for _, brand, product in PRODUCTS],
        CATEGORIES: [[name] for name, _, _ in PRODUCTS],
        BRAND: [brand for _, brand, _ in PRODUCTS],
    }
    return pa.table(events), pa.table(item_metadata)


def generate_reviews() -> tuple[pa.Table, pa.Table]:
    """Reviews and items, with ratings that drift, are missing or are dishonest."""
    simulator = RatingSimulator(
        SimulationConfig(
            user_count=600, item_count=len(PRODUCTS), rating_count=15_000, missing_fraction=0.2, dishonest_fraction=0.05
        )
    )
    items = simulator.generate_items().select([ITEM, RELEASED])
    titles = [f"{brand} {product}" for _, brand, product in PRODUCTS]
    return pa.concat_tables(simulator.generate_events()).select([USER, ITEM, TIME, RATING, TEXT]), items.append_column(
        TITLE, [titles]
    )
