"""Values from input files in messages and on the terminal."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.next_item.support import generate_interactions

EVENT_TYPE = "view\x1b[2J\nerror: forged\x9b"
ESCAPED_EVENT_TYPE = r"view\x1b[2j\nerror: forged\x9b"


@pytest.mark.parametrize(("targets", "exit_code"), [("absent", 2), (f"[{EVENT_TYPE!a}]".replace("'", '"'), 0)])
def test_control_characters_of_an_event_type_are_escaped(cli, tmp_path, targets, exit_code):
    events, _ = generate_interactions(40)
    event_types = [EVENT_TYPE if row % 4 else "search" for row in range(len(events))]
    pq.write_table(events.append_column("event_type", pa.array(event_types)), tmp_path / "events.parquet")
    options = ["--events", tmp_path / "events.parquet", "--out", tmp_path / "run", "--set", f"events.targets={targets}"]
    result = cli("train", "popular", *options)
    assert result.code == exit_code, result.err
    assert ESCAPED_EVENT_TYPE in result.err
    assert all(line.isprintable() and not line.startswith("error: forged") for line in result.err.split("\n"))
