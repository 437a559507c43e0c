import os
import subprocess
import sys

import pyarrow as pa
import pytest

from distrec.config.reading import ReaderConfig
from distrec.core.errors import InputError
from distrec.data.formats import json_lines
from distrec.data.schema import columns as c
from distrec.data.sources import build_read_plan, compute_fingerprint, find_missing_items, plan_items, read_items
from tests.reading.cases import CSV, EVENTS, to_csv, to_json, write_files
from tests.reading.support import REQUIRED, build_log, build_plan, get_error_message, read_events


def test_globs_directorys_and_links(write_file, tmp_path):
    for name in ("a/1.csv", "a/2.csv", "a/notes/3.txt", "b[1].csv", "_old/4.csv"):
        write_file(build_log(c.ITEM, [name]), name)
    (tmp_path / "link.csv").symlink_to(tmp_path / "a/1.csv")
    (tmp_path / "linked").symlink_to(tmp_path / "a")
    assert read_events(tmp_path / "a/*.csv")[c.ITEM] == ["a/1.csv", "a/2.csv"]
    assert read_events(tmp_path / "[a_]*")[c.ITEM] == ["a/1.csv", "a/2.csv", "a/notes/3.txt"]
    assert read_events(tmp_path / "linked")[c.ITEM] == ["a/1.csv", "a/2.csv", "a/notes/3.txt"]
    assert read_events(tmp_path / "b[1].csv")[c.ITEM] == ["b[1].csv"]
    assert read_events(tmp_path / "_old")[c.ITEM] == ["_old/4.csv"]
    assert read_events(tmp_path / "link.csv")[c.ITEM] == ["a/1.csv"]


def test_a_linked_directory_inside_a_directory_is_read(write_file, tmp_path):
    write_file(build_log(c.ITEM, ["here"]), "log/a.csv")
    write_file(build_log(c.ITEM, ["there"]), "archive/b.csv")
    (tmp_path / "log/older").symlink_to(tmp_path / "archive")
    (tmp_path / "log/loop").symlink_to(tmp_path / "log")
    assert read_events(tmp_path / "log")[c.ITEM] == ["here", "there"]


def test_two_columns_that_could_be_meant_are_both_named(write_file):
    path = write_file("user,Product ID,sku\nu,p,s\n")
    assert "--set 'columns.item_id=Product ID' or --set columns.item_id=sku" in get_error_message(path)
    assert read_events(path, {c.ITEM: "sku"})[c.ITEM] == ["s"]
    assert read_events(write_file("user,item_id,sku\nu,i,s\n"))[c.ITEM] == ["i"]
    assert "two columns named 'sku'" in get_error_message(write_file("user,sku,sku\nu,a,b\n"))


def test_only_requested_columns_are_looked_at(write_file):
    path = write_file("userId,sku,stars,overall\nu,i,bad,bad\n")
    assert build_read_plan(path, ReaderConfig(), REQUIRED, (c.TIME,)).columns == {c.USER: "userId", c.ITEM: "sku"}


def test_a_given_name_must_be_there_and_is_not_taken_twice(write_file):
    path = write_file("user,item,score\nu,i,0.5\n")
    assert "no column 'custmer', which columns.user_id names" in get_error_message(path, {c.USER: "custmer"})
    assert build_plan(path, {c.PROPENSITY: "score"}).columns == {c.USER: "user", c.ITEM: "item", c.PROPENSITY: "score"}


def test_a_likely_time_column_is_not_ignored_in_silence(write_file):
    path = write_file("user,item,viewed_at\nu,i,5\n")
    assert "--set columns.timestamp=viewed_at" in get_error_message(path)
    assert read_events(path, {c.TIME: "viewed_at"})[c.TIME] == [5 * c.SECOND]
    assert c.TIME not in read_events(path, {c.TIME: "none"})


def build_late_key_log(**keys):
    """JSON Lines whose last record alone has these keys."""
    return to_json([*({c.USER: "u", c.ITEM: n} for n in range(30)), {c.USER: "u", c.ITEM: 30} | keys])


@pytest.mark.parametrize("key", ["rating", "stars", "Star Rating"])
def test_a_json_key_that_comes_late_is_not_lost(write_file, small_blocks, monkeypatch, key):
    path = write_file(build_late_key_log(**{key: 4}), "e.jsonl")
    assert read_events(path)[c.RATING] == [None] * 30 + [4]
    # The driver does not search all of a very large input.
    monkeypatch.setattr(json_lines, "MAX_SCANNED_BYTES", 0)
    assert f"line 31: the key {key!r} first appears here" in get_error_message(path)
    assert read_events(path, {c.RATING: key})[c.RATING] == [None] * 30 + [4]
    assert c.RATING not in read_events(path, {c.RATING: "none"})


def test_late_keys_that_change_nothing_are_ignored(write_file, small_blocks):
    path = write_file(build_late_key_log(uid="other", details={"stars": 4}, note='"stars": 4', action=None), "e.jsonl")
    assert list(build_plan(path).columns) == [c.USER, c.ITEM]
    assert read_events(path)[c.USER] == ["u"] * 31


def test_all_keys_of_an_item_file_are_found(write_file, small_blocks):
    items = read_items(
        write_file(build_late_key_log(manufacturer="Acme", Genres=["a", "b"]), "i.jsonl"), ReaderConfig()
    ).to_pylist()
    assert items[29:] == [
        {c.ITEM: "29", c.CATEGORIES: [], c.BRAND: None},
        {c.ITEM: "30", c.CATEGORIES: ["a", "b"], c.BRAND: "Acme"},
    ]


def test_events_and_items_each_have_their_encoding_and_header(write_file):
    utf8, cp1252 = write_file("é,é\n", "a.csv"), write_file("é,é\n".encode("cp1252"), "b.csv")
    headers = {"header": "user,item", "items_header": "item,title"}
    for log_path, items_path, key in ((utf8, cp1252, "items_encoding"), (cp1252, utf8, "encoding")):
        read = headers | {key: "cp1252"}
        assert read_events(log_path, **read)[c.USER] == ["é"]
        assert read_items(items_path, ReaderConfig(read=read)).to_pylist() == [{c.ITEM: "é", c.TITLE: "é"}]
    with pytest.raises(InputError, match=r"b.csv, line 1 is not UTF-8.*read.items_encoding"):
        read_items(cp1252, ReaderConfig(read=headers | {"encoding": "cp1252"}))


def test_the_fingerprint_follows_content_order_and_meaning(tmp_path):
    def get_fingerprint(directory, *contents, **settings):
        files = {f"{directory}{n}.csv": content for n, content in enumerate(contents)}
        return compute_fingerprint(build_plan(write_files(tmp_path / directory, files), **settings))

    one, two = build_log(c.TIME, [1]), build_log(c.TIME, [2])
    assert get_fingerprint("a", one, two) == get_fingerprint("b", one, two)
    others = [
        get_fingerprint("c", two, one),
        get_fingerprint("d", one, two, time_unit="ms"),
        get_fingerprint("e", one, two, columns={c.TIME: "none"}),
    ]
    others += [get_fingerprint("event_type=view", one, two), get_fingerprint("event_type=buy", one, two)]
    assert len({get_fingerprint("a", one, two), *others}) == 6


def test_the_fingerprint_sees_a_change_of_the_same_size_and_time(write_file):
    path = write_file(build_log(c.TIME, [1]))
    before, stat = compute_fingerprint(build_plan(path)), os.stat(path)
    os.utime(write_file(build_log(c.TIME, [2])), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_fingerprint(build_plan(path)) != before


def test_the_fingerprint_of_a_table_follows_its_data():
    table = pa.Table.from_pylist(EVENTS)
    assert compute_fingerprint(build_plan(table)) == compute_fingerprint(
        build_plan(pa.concat_tables([table[:7], table[7:]]))
    )
    assert compute_fingerprint(build_plan(table[:9])) != compute_fingerprint(build_plan(table[1:10]))


def test_the_item_file_may_name_its_ids_otherwise(write_file):
    reading = ReaderConfig(columns={c.ITEM: "ref"})
    assert read_items(write_file("id,sku,ref\n1,s,r\n"), reading).to_pydict() == {c.ITEM: ["r"]}
    assert read_items(write_file("id,sku\n1,s\n"), reading).to_pydict() == {c.ITEM: ["s"]}
    assert read_items(write_file("key,sku\nk,s\n"), ReaderConfig(columns={"catalogue_id": "key"})).to_pydict() == {
        c.ITEM: ["k"]
    }


def test_availability(write_file):
    listed = read_items(write_file("sku\n007\n\n7\n007\n"), ReaderConfig(columns={c.TITLE: "label"}))
    assert listed.to_pydict() == {c.ITEM: ["007", "7"]}
    items = read_items(write_file("sku,in stock\na,Yes\nb,0\nc,12\nd,\ne,out of stock\nf,no\nf,TRUE\n"), ReaderConfig())
    assert items[c.AVAILABLE].to_pylist() == [True, False, True, None, False, True]
    with pytest.raises(InputError, match="line 2: available 'soon'"):
        read_items(write_file("sku,available\na,soon\n"), ReaderConfig())


def test_the_whole_column_determines_what_separates_categories(write_file, small_blocks):
    rows = "".join(f'{n},"Pots, Pans"\n' for n in range(30))
    path = write_file(f"sku,category\n{rows}last,Home|Garden\n")
    assert read_items(path, ReaderConfig())[c.CATEGORIES].to_pylist()[-2:] == [["Pots, Pans"], ["Home", "Garden"]]
    given = ReaderConfig(read={"category_separator": ","})
    assert read_items(path, given)[c.CATEGORIES].to_pylist()[-2:] == [["Pots", "Pans"], ["Home|Garden"]]


def test_the_larger_movielens_item_file_is_utf8(write_file):
    path = write_file("1::Toy Story (1995)::Adventure|Animation\n2::Café (2001)::Drama\n", "movies.dat")
    assert read_items(path, ReaderConfig())[c.TITLE][1].as_py() == "Café (2001)"


def test_an_item_file_must_match_a_tenth_of_the_events_items(write_file):
    plan = plan_items(write_file("sku,title\n0,Tea\nB00X,Mug\n", "items.csv"), ReaderConfig())
    items = pa.array(["0", "B00X"])
    assert find_missing_items(plan, items, pa.array(map(str, range(10)))).to_pylist() == list("123456789")
    with pytest.raises(InputError, match=r"items.csv has only 1 of the 11 items.*'B00X'.*'1'.*catalogue_id=NAME"):
        find_missing_items(plan, items, pa.array(map(str, range(11))))


@pytest.mark.parametrize("table_format", ["csv", "jsonl", "arrow"])
def test_the_item_column_that_matches_the_events_is_named(write_file, table_format):
    # `stock` matches some ids by chance, and `notes` is too long for an id.
    records = [
        {"sku": f"s{n}", **dict.fromkeys("abcdefghij", "x"), "stock": n % 3, "notes": "x" * 3_000, "Old key": n}
        for n in range(10)
    ]
    serializers = {"csv": to_csv, "jsonl": to_json}
    source = pa.Table.from_pylist(records)
    if table_format in serializers:
        source = write_file(serializers[table_format](records), f"items.{table_format}")
    item_ids = read_items(source, ReaderConfig())[c.ITEM].combine_chunks()
    with pytest.raises(InputError, match=r"'Old key' has 10 of them: to use it, --set 'columns\.catalogue_id=Old key'"):
        find_missing_items(plan_items(source, ReaderConfig()), item_ids, pa.array(map(str, range(12))))


def test_reading_imports_nothing_heavy(write_file):
    script = (
        "import sys; from distrec.config.reading import ReaderConfig;"
        "from distrec.data.sources import build_read_plan, read_all;"
        f"read_all(build_read_plan({write_file(CSV)!r}, ReaderConfig(), {REQUIRED}));"
        "print({'ray', 'torch', 'numba', 's3fs'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
