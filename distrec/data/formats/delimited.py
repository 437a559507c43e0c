"""Delimited text. Arrow parses blocks of complete records independently."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distrec.config.reading import ParsingConfig
from distrec.core.arrays import lengths_to_offsets
from distrec.core.errors import InputError
from distrec.data.formats import spreadsheet, text
from distrec.data.formats.base import ChunkLoader, FileRange, RawChunk, TableSource
from distrec.data.schema import columns as c
from distrec.data.schema.column_resolver import ColumnResolver
from distrec.data.schema.layouts import DIALECTS, CsvDialect
from distrec.data.sources.listing import FileInfo, map_files

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50
HEADER_RULE_PATTERN = r"(?=.*--)[-+:|,;\s]+"  # The line under the header of a table from Markdown or an SQL client.
LAST_ODD_QUOTE_RUN = re.compile(rb'(?s).*"(?<!"")((?:"")*+)(?!")')


def _parse_first_record(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the first record and its line count."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        return [cell.strip() for cell in next(reader, [])], reader.line_num
    return [], 1


def _find_header(lines: list[str], resolver: ColumnResolver, read: ParsingConfig) -> tuple[str, list[str], int]:
    """Return the delimiter, the column names and the count of lines before the data.

    The header is the line with the most recognized column names.
    """
    records = [
        (delimiter, *_parse_first_record(lines[start:], delimiter), start)
        for start, line in enumerate(lines[:MAX_HEADER_LINE])
        for delimiter in DELIMITERS
        if delimiter in line or (delimiter == "," and line.strip())
    ]
    scores = [resolver.count_recognized(names) for _, names, _, _ in records]
    best_score = max(scores, default=0)
    is_recognized = best_score >= len(resolver.required)
    best = [record for record, score in zip(records, scores, strict=True) if score == best_score or not is_recognized]
    delimiter, names, length, start = max(best, key=lambda record: sum(map(bool, record[1])), default=(",", [], 0, 0))
    if read.header and not is_recognized:
        return delimiter, [name.strip() for name in read.header.split(",")], 0
    return delimiter, names, start + length


@dataclass(frozen=True)
class CsvSource(TableSource):
    dialect: CsvDialect
    skip_lines: int
    skip_initial_space: bool = False  # Whether a space follows each delimiter, and so comes before an opening quote.
    escape: str | None = None  # The setting `read.escape`, or "backslash" if that was detected.
    detects_quotes: bool = True  # False if `read.quotes` is set.

    @classmethod
    def from_file(cls, file: FileInfo, resolver: ColumnResolver, read: ParsingConfig, start: bytes) -> Self:
        first = text.normalize_newlines(start).partition(b"\n")[0].decode(errors="replace").strip()
        for known in DIALECTS.values():
            if re.fullmatch(known.first_line, first) and not (read.header and known.names):
                names = known.names or tuple(first.split(known.delimiter))
                dialect = replace(known, encoding=read.encoding or known.encoding)
                return cls(file, (*names, c.CATEGORIES) if known.flags else names, dialect, 0 if known.names else 1)
        _, head = next(text.iter_blocks(file, read.encoding, sample=True))
        lines = [line + "\n" for line in head.decode().split("\n", 2 * MAX_HEADER_LINE)[:-1]]
        delimiter, header, skip = _find_header(lines, resolver, read)
        spaced = bool(lines) and f"{delimiter} " in lines[max(skip - 1, 0)]
        if skip and re.fullmatch(HEADER_RULE_PATTERN, "".join(lines[skip : skip + 1])):
            skip += 1
        cells, _ = _parse_first_record(lines[skip:], delimiter)
        if not any(cells[len(header) :]):  # Some programs end each row, but not the header, with a delimiter.
            header += cells[len(header) :]
        dialect = CsvDialect("", delimiter, encoding=read.encoding or "utf-8", quotes=read.quotes is not False)
        source = cls(file, tuple(header), dialect, skip, spaced, read.escape, read.quotes is None)
        if read.escape is None and source._needs_backslash_escapes(head.split(b"\n", skip)[-1], is_complete=False):
            return replace(source, escape="backslash")
        return source

    def format_location(self, row: int) -> str:
        return f"{self.file.path}, line {row}"

    @property
    def decimal_comma(self) -> bool:
        return self.dialect.delimiter == ";"

    @property
    def category_separators(self) -> str:
        return self.dialect.separators

    @property
    def is_splittable(self) -> bool:
        return text.is_seekable(self.file, self.dialect.encoding)

    def find_records_end(self, lines: bytes, first: bool) -> int:
        above = (
            re.match(rb"(?:%s)?(?:[^\r\n]*+(?:\r\n?|\n)){0,%d}" % (text.BOM, self.skip_lines), lines) if first else None
        )
        start = above.end() if above else 0
        return start + self._find_last_record_end(lines[start:].replace(b"\r", b"\n"))

    def estimate_size(self, names: Sequence[str]) -> int:
        return text.estimate_uncompressed_size(self.file)

    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        blocks = text.iter_blocks(
            self.file, self.dialect.encoding, sample, self._find_last_record_end, self.skip_lines, file_range
        )
        for lines, block in blocks:
            yield partial(self._load_chunk, names, lines, block)

    def read_with(self, others: Sequence[TableSource], names: Sequence[str]) -> list[RawChunk] | None:
        if any(replace(other, file=self.file) != self for other in others):
            return None
        files = [source.file for source in (self, *others)]
        blocks = map_files(
            lambda n: b"".join(
                x for _, x in text.iter_blocks(files[n], self.dialect.encoding, False, skip=self.skip_lines)
            ),
            files,
        )
        offsets = lengths_to_offsets(np.array([block.count(b"\n") for block in blocks]))
        # A quote that is not closed must not run into the next file.
        if not offsets[-1] or any(self._find_last_record_end(block) < len(block) for block in blocks):
            return None
        try:
            rows, columns = self._load_chunk(names, range(offsets[-1]), b"".join(blocks))
        except InputError:  # Reading the files one by one locates it.
            return None
        bounds = np.searchsorted(rows.to_numpy(), offsets)
        rows = pa.array(rows.to_numpy() - np.repeat(offsets[:-1], np.diff(bounds)) + self.skip_lines + 1)
        return [
            (rows.slice(start, length), {name: values.slice(start, length) for name, values in columns.items()})
            for start, length in zip(bounds[:-1].tolist(), np.diff(bounds).tolist(), strict=True)
        ]

    def _find_open_quote(self, data: bytes, end: int) -> int | None:
        """Return the offset of the quote that is still open at `end`, if any.

        An even run of quotes changes nothing. An odd run at the start of a cell opens or closes; any other odd run
        leaves no quote open, so the backward scan stops there.
        """
        toggles = []
        while self.dialect.quotes and (run := LAST_ODD_QUOTE_RUN.match(data, 0, data.rfind(b'"', 0, end) + 1)):
            end = run.start(1) - 1
            before = data[max(end - 64, 0) : end].rstrip(b" " if self.skip_initial_space else b"")[-1:]
            if before not in (b"", b"\n", self.dialect.delimiter.encode()):
                break
            toggles.append(end)
        return toggles[0] if len(toggles) % 2 else None

    def _find_last_record_end(self, data: bytes) -> int:
        if self.escape == "backslash":
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        end = text.find_last_line_end(data)
        while (quote := self._find_open_quote(data, end)) is not None:
            end = data.rfind(b"\n", 0, quote) + 1
        return end

    def _build_error(self, lines: range, before: bytes, problem: str) -> InputError:
        return InputError(f"{self.file.path}, line {lines[text.count_lines(before)]}: {problem}")

    def _needs_backslash_escapes(self, block: bytes, is_complete: bool = True) -> bool:
        """Whether the quotes in `block` are well-formed only if a backslash escapes them."""
        if not self.dialect.quotes or b'\\"' not in block:
            return False
        end = re.escape(self.dialect.delimiter) + r"\n"

        def is_well_formed(content: str) -> bool:
            last_cell = "" if is_complete else f'(?: *"{content})?'
            pattern = rf'(?s)(?:(?: *+"{content}" *+|(?! *")[^{end}]*+)[{end}])*+{last_cell}'
            return bool(re.fullmatch(pattern.encode(), block))

        return not is_well_formed('(?:[^"]++|"")*+') and is_well_formed(r'(?:[^"\\]++|\\.)*+')

    def _unescape_backslashes(self, block: bytes) -> bytes:
        """Rewrite the quoted values of `block` with doubled quotes. Outside quotes a backslash is plain text."""

        def rewrite_value(match: re.Match[bytes]) -> bytes:
            return re.sub(rb'\\([\\"\n])', lambda escape: escape[1].replace(b'"', b'""'), match[0])

        quoted = rf'(?s)(?<![^{re.escape(self.dialect.delimiter)}\n]) *"(?:[^"\\]++|\\.|"")*+"'
        return re.sub(quoted.encode(), rewrite_value, block) if b"\\" in block else block

    def _check_merged_rows(self, block: bytes, numbers: np.ndarray, cells: list[pa.Array], first_line: int) -> None:
        """Raise if a quoted value spans lines that are rows themselves, as when two rows have a literal quote each."""
        delimiter, raw_lines = self.dialect.delimiter, None
        for index, column in enumerate(cells):
            breaks, delimiters = (pc.count_substring(column, x).fill_null(0).to_numpy() for x in ("\n", delimiter))
            for row in np.flatnonzero((breaks > 0) & (delimiters >= 0.9 * breaks * max(len(cells) - 1, 1))):
                raw_lines = raw_lines or block.decode().split("\n")
                start = numbers[row] - first_line
                lines = [line.split(delimiter) for line in raw_lines[start : start + 2]]
                # Prose has commas too, so the other cells of the first two lines must look alike.
                shapes = [
                    [(bool(re.search(r"\d", x)), x.startswith(" ")) for x in line[:index] + line[index + 1 :]]
                    for line in lines
                ]
                are_alike = delimiter == "\t" or (shapes[0] == shapes[1] and any(map(any, shapes[0])))
                if are_alike and len(lines[0]) == len(lines[1]) == len(cells):
                    raise InputError(
                        f"{self.format_location(numbers[row])}: a quoted value spans {breaks[row] + 1} lines "
                        "that look like rows. If quotes are plain text here, --set read.quotes=false; "
                        "if it is one value, --set read.quotes=true"
                    )

    def _check_quotes(self, lines: range, block: bytes) -> None:
        """Raise on an unbalanced quote, which would merge all rows up to the next quote into one value."""
        end = re.escape(self.dialect.delimiter) + r"\n"
        cell = rf'"(?:[^"]++|"")*+" *+|"(?:[^"\n]++|"")*+"[^{end}]*+|(?!")[^{end}]*+'
        well_formed = re.match(rf"(?:(?:{cell})[{end}])*+".encode(), block)
        if well_formed and well_formed.end() < len(block):
            problem = "a quote is opened and not closed. If quotes are plain text here, --set read.quotes=false"
            if b'\\"' in block and self.escape is None:
                problem += "; if a backslash escapes them, --set read.escape=backslash"
            raise self._build_error(lines, block[: well_formed.end()], problem)

    def _parse_block(self, lines: range, block: bytes) -> list[pa.Array]:
        delimiter = self.dialect.delimiter
        if len(delimiter) > 1:
            block, delimiter = block.replace(delimiter.encode(), b"\x1f"), "\x1f"
        flags = self.dialect.flags
        positions = [str(n) for n in range(len(self.dialect.names + flags if flags else self.names))]
        too_long = []

        def record_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            too_long.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=positions, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=self.dialect.quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                pad_short_rows=True,
                invalid_row_handler=record_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(positions, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        if self.dialect.quotes and (len(table) < len(lines) or self._find_open_quote(block, len(block)) is not None):
            self._check_quotes(lines, block)
        if too_long:
            row = too_long[0]
            problem = (
                f"{row.actual_columns} values for {row.expected_columns} columns: quote any that has {delimiter!r}"
            )
            raise self._build_error(lines, block[: max((b"\n" + block).find(b"\n" + row.text.encode()), 0)], problem)
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _load_chunk(self, names: Sequence[str], lines: range, block: bytes) -> RawChunk:
        if self.skip_initial_space:
            block = re.sub(rf'(?<=[{re.escape(self.dialect.delimiter)}]) +(?="("")*+(?!"))'.encode(), b"", block)
        if self.escape == "backslash":
            block = self._unescape_backslashes(block)
        elif self.escape is None and self._needs_backslash_escapes(block):
            problem = "a quote is escaped with a backslash, as Spark and MySQL write it: --set read.escape=backslash"
            raise self._build_error(lines, block[: block.index(b'\\"')], problem)
        cells = self._parse_block(lines, block)
        if b"'" in block:
            cells = [spreadsheet.unescape_formulas(column) for column in cells]
        numbers = np.arange(lines.start, lines.start + len(cells[0]))
        if len(numbers) < len(lines):
            breaks = sum(pc.count_substring(column, "\n").fill_null(0).to_numpy() for column in cells)
            numbers += np.cumsum(breaks) - breaks
            if self.detects_quotes:
                self._check_merged_rows(block, numbers, cells, lines.start)
        rows = pa.array(numbers)
        if (filler := self._find_non_data_rows(cells)).true_count:
            rows, *cells = (column.filter(pc.invert(filler)) for column in (rows, *cells))
        if flags := self.dialect.flags:
            marked = (
                pc.if_else(pc.equal(x, "1"), name, "") for x, name in zip(cells[-len(flags) :], flags, strict=True)
            )
            cells[-len(flags) :] = [pc.binary_join_element_wise(*marked, "|")]
        return rows, {name: cells[self.names.index(name)] for name in names}

    def _find_non_data_rows(self, cells: list[pa.Array]) -> pa.Array:
        """Return a mask of blank rows, Markdown fences, row counts and repeated headers."""
        filler = pc.equal(cells[0], self.names[0]).fill_null(False)
        if filler.true_count and len(cells) > 1:
            filler = pc.and_(filler, pc.equal(cells[1], self.names[1]).fill_null(False))
        if cells[-1].null_count or self.skip_initial_space or len(cells) == 1:
            blank = [pc.utf8_is_space(column).fill_null(True) for column in cells]
            if len(cells) == 1 or reduce(pc.and_, blank[1:]).true_count:
                blank[0] = pc.or_(
                    blank[0], pc.match_substring_regex(cells[0], text.NON_DATA_LINE_PATTERN).fill_null(False)
                )
            filler = pc.or_(filler, reduce(pc.and_, blank))
        return filler
