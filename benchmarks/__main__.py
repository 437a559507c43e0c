"""Run the speed benchmarks one after another, each beside its peer, and print their results together.

DATA is the directory of public data sets. All of them take several hours on two cores.
"""

import argparse
import subprocess
import sys
from pathlib import Path

BEAUTY = "--events {data}/beauty/events.parquet --items {data}/beauty/items.parquet"
MOVIES = "--events {data}/ml-latest-small/ratings.csv --items {data}/ml-latest-small/movies.csv"
LASTFM = "--events {data}/lastfm/events.parquet --items {data}/lastfm/items.parquet --set rerank=false --set epochs=4"
BENCHMARKS = {
    "beauty": f"benchmarks/time_to_accuracy.py {BEAUTY}",
    "movies": f"benchmarks/time_to_accuracy.py {MOVIES}",
    "loader": f"benchmarks/loader.py {BEAUTY}",
    "steps": "benchmarks/steps.py",
    "scale": "benchmarks/scale.py",
    "large-catalog": "benchmarks/large_catalog.py",
    "nodes": f"-m benchmarks.cluster {LASTFM} --reviews {{data}}/reviews/reviews_Musical_Instruments_5.json.gz",
    "recommending": f"benchmarks/recommending.py {BEAUTY}",
    **{name: f"benchmarks/shop_logs.py {name} {{data}}" for name in ("retail", "tafeng", "diginetica")},
    "next-visit": "benchmarks/shop_logs.py beauty {data}",
    "ratings": "benchmarks/ratings.py --data {data} --only speed",
    "reading": "benchmarks/read_csv.py",
    "commands": "benchmarks/commands.py",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
options, results = parser.parse_args(), []
for name in options.only:
    arguments = [each.format(data=options.data) for each in BENCHMARKS[name].split()]
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    results.append(f"== {name}\n{done.stdout}")
    print(results[-1], file=sys.stderr, flush=True)
print(*results, sep="\n")
