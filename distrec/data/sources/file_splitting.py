"""Splits large text files into byte ranges that tasks read in parallel.

A newline may be inside a quoted value, which only the preceding text shows. So a task scans each byte range under
both assumptions, and the driver then resolves the true state from the start of the file.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from distrec.core import storage
from distrec.data.formats import text
from distrec.data.formats.base import TableSource
from distrec.data.sources.listing import FileInfo
from distrec.data.sources.planning import FileSplit, ReadPlan

SPLIT_BYTES = 2**27
OPEN_QUOTE = b'"\n'


class _FilePosition(NamedTuple):
    """A byte offset in the file, and the count of the range's lines before it."""

    byte: int
    lines: int


class RecordBoundaryScan(NamedTuple):
    end: _FilePosition
    # The end of the last whole record: if no quote was open at the start, and if one was.
    records: tuple[_FilePosition, _FilePosition]


def split_large_files(
    plan: ReadPlan, map_tasks: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
) -> ReadPlan:
    """Return `plan` with smaller splits that yield the same rows and line numbers."""
    splits = []
    for split in plan.splits:
        source = plan.files[split.file_index].source
        if split == FileSplit(split.file_index, None) and source.is_splittable and source.file.size > 2 * SPLIT_BYTES:
            byte_ranges = [(offset, offset + SPLIT_BYTES) for offset in range(0, source.file.size, SPLIT_BYTES)]
            if all(scans := map_tasks(partial(_scan_record_boundaries, source), byte_ranges)):
                splits += [FileSplit(split.file_index, byte_range) for byte_range in _merge_scans(scans)]
                continue
        splits.append(split)
    return replace(plan, splits=tuple(splits))


def _find_line_start(file: FileInfo, offset: int) -> int | None:
    """Return the start of the next line, or None if it is more than `SAMPLE_BYTES` ahead."""
    if not 0 < offset < file.size:
        return min(offset, file.size)
    ahead = storage.get_filesystem(file.path).cat_file(file.path, start=offset, end=offset + text.SAMPLE_BYTES)
    if b"\n" in ahead:
        return offset + ahead.index(b"\n") + 1
    return file.size if offset + len(ahead) == file.size else None


def _scan_record_boundaries(source: TableSource, byte_range: tuple[int, int]) -> RecordBoundaryScan | None:
    file = source.file
    with storage.translate_errors(file.path):
        start, stop = (_find_line_start(file, offset) for offset in byte_range)
        if start is None or stop is None:
            return None
        data = storage.get_filesystem(file.path).cat_file(file.path, start=start, end=stop) if start < stop else b""

    def get_position(length: int) -> _FilePosition:
        return _FilePosition(start + length, text.count_lines(text.normalize_newlines(data[:length])))

    if_quoted = max(source.find_records_end(OPEN_QUOTE + data, first=False) - len(OPEN_QUOTE), 0)
    return RecordBoundaryScan(
        get_position(len(data)), (get_position(source.find_records_end(data, first=not start)), get_position(if_quoted))
    )


def _merge_scans(scans: list[RecordBoundaryScan]) -> Iterator[text.ByteRange]:
    """End each split at the last record boundary of a scanned range. A range without one is merged with the next."""
    start, first_line, line, quoted = 0, 1, 1, False
    for scan in scans[:-1]:
        cut = scan.records[quoted]
        if cut.lines:
            yield text.ByteRange(start, cut.byte, first_line)
            start, first_line = cut.byte, line + cut.lines
        if scan.end.lines:
            line, quoted = line + scan.end.lines, cut != scan.end
    if start < scans[-1].end.byte:
        yield text.ByteRange(start, scans[-1].end.byte, first_line)
