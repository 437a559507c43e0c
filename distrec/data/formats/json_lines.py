"""JSON Lines. Arrow parses blocks with consistent value types, and Python parses the others."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from distrec.config.reading import ParsingConfig
from distrec.core.errors import InputError
from distrec.data.formats import text
from distrec.data.formats.base import ChunkLoader, FileRange, RawChunk, TableSource
from distrec.data.formats.nested import FieldPath, get_field
from distrec.data.schema import columns as c
from distrec.data.schema.column_resolver import ColumnResolver, format_setting, normalize_column_name
from distrec.data.schema.values import format_value, is_list
from distrec.data.sources.listing import FileInfo

# The driver searches an input up to this size for keys that first appear late. In a larger one the tasks do.
MAX_SCANNED_BYTES = 2**30
# Of the records whose only matching key is already known at another path, this many per block are parsed.
MAX_RECHECKED_RECORDS = 200
MAX_DEPTH = 8
JsonRecords = dict[int, dict[str, Any]]


class _DecimalLiteral(str):
    """A number with a fraction, as it was written. As a float, an id like 1234567890.1700000001 would lose digits."""


LEAF_TYPES = {str: "string", int: "int64", float: "float64", _DecimalLiteral: "float64", bool: "bool"}
DECODER = json.JSONDecoder(
    strict=False, parse_float=lambda x: _DecimalLiteral(x) if re.fullmatch(r"-?\d+\.0*[1-9]\d*", x) else float(x)
)


class JsonField(NamedTuple):
    steps: tuple[str | None, ...]  # The keys down to the field, with None for each list.
    leaf_type: str | None  # None if only nulls were seen.

    @property
    def path(self) -> FieldPath:
        return tuple(step for step in self.steps if step is not None)


def _collect_fields(value: Any, steps: tuple[str | None, ...], types: dict[tuple, str | None]) -> None:
    if isinstance(value, dict) and len(steps) < MAX_DEPTH:
        for key, child in value.items():
            _collect_fields(child, (*steps, str(key)), types)
    elif isinstance(value, list) and len(steps) < MAX_DEPTH:
        for element in value or [None]:
            _collect_fields(element, (*steps, None), types)
    elif types.get(steps) is None or isinstance(value, float | _DecimalLiteral):
        types[steps] = LEAF_TYPES.get(type(value))


def _build_type(fields: list[JsonField], depth: int = 0) -> pa.DataType:
    """Build the Arrow type of `fields`, whose first `depth` steps are equal. The first of conflicting shapes wins."""
    steps, leaf_type = fields[0]
    if len(steps) == depth:
        return pa.type_for_alias(leaf_type or "string")
    children: dict[str | None, list[JsonField]] = {}
    for each in fields:
        if len(each.steps) > depth:
            children.setdefault(each.steps[depth], []).append(each)
    if steps[depth] is None:
        return pa.list_(_build_type(children[None], depth + 1))
    return pa.struct((key, _build_type(group, depth + 1)) for key, group in children.items() if key is not None)


@lru_cache(maxsize=64)
def _get_parse_options(fields: tuple[JsonField, ...]) -> pyarrow.json.ParseOptions:
    schema = pa.schema(_build_type(list(fields)) if fields else [])
    return pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")


def _extract_value(value: Any, path: FieldPath) -> Any:
    if isinstance(value, list):
        return [_extract_value(element, path) for element in value]
    if path:
        return _extract_value(value.get(path[0]), path[1:]) if isinstance(value, dict) else None
    if isinstance(value, dict):
        raise TypeError
    return format_value(value)


def _get_depth(value: Any) -> int:
    return 1 + max(map(_get_depth, value), default=0) if isinstance(value, list) else 0


def _pad_depth(value: Any, depth: int) -> Any:
    """Wrap the scalars in `value` in lists, so that all are at `depth`."""
    if not depth or value is None:
        return value
    return [_pad_depth(element, depth - 1) for element in (value if isinstance(value, list) else [value])]


def _has_inexact_floats(values: pa.Array) -> bool:
    while is_list(values.type):
        values = values.flatten()
    numbers = values.drop_null().to_numpy() if pa.types.is_floating(values.type) else np.zeros(0)
    return bool(((np.floor(numbers) != numbers) | (np.abs(numbers) >= 2**53)).any())


@lru_cache(maxsize=64)
def _get_key_pattern(keys: tuple[str, ...]) -> pc.MatchSubstringOptions:
    """Match any of the normalized `keys` as a JSON key, in any spelling."""
    spellings = "|".join("[ _.-]*".join(key) for key in keys)
    return pc.MatchSubstringOptions(rf"""(?i)["'.][ _$@]*({spellings})(_\d+)* *([(\[][^"']*)?["']\s*:""")


@dataclass(frozen=True)
class JsonSource(TableSource):
    encoding: str | None
    is_document: bool  # An array, or objects of several lines each, which must be parsed whole.
    fields: tuple[JsonField, ...] = field(repr=False)
    resolver: ColumnResolver = field(repr=False)
    is_scanned: bool = field(repr=False, default=False)  # Whether all lines were searched for keys.

    @classmethod
    def from_file(
        cls, file: FileInfo, resolver: ColumnResolver, read: ParsingConfig, start: bytes, input_size: int
    ) -> Self:
        """Infer the schema. Writers omit null keys, so later lines are searched for more."""
        is_document = bool(re.match(rb"(```\w*\s+)?(\[|{\s*?[\r\n])", start))
        source = cls(file, (), read.encoding, is_document, (), resolver, is_scanned=True)
        blocks = source._iter_blocks(sample=True)
        source = source._add_fields(source._parse_records(*next(blocks)).values())
        if next(blocks, None) is None:
            return source
        for lines, block in source._iter_blocks(sample=False):
            source = source._add_fields(source._find_records_with_unseen_keys(lines, block).values(), nulls=False)
            if input_size > MAX_SCANNED_BYTES and not (resolver.is_catalog or resolver.is_incomplete(source.names)):
                return replace(source, is_scanned=False)
        return source

    def _add_fields(self, records: Iterable[dict[str, Any]], nulls: bool = True) -> Self:
        """Add the fields of `records`, including those that are always null if `nulls`."""
        types: dict[tuple, str | None] = dict(self.fields)
        for record in records:
            _collect_fields(record, (), types)
        fields: dict[str, JsonField] = {}
        for each in map(JsonField._make, types.items()):
            name = ".".join(each.path)
            is_kept = nulls or each.leaf_type or name in self.names
            if is_kept and (name not in fields or fields[name].leaf_type is None):
                fields[name] = each
        # A null in place of an object is not a column.
        parents = {each.path[:length] for each in fields.values() for length in range(1, len(each.path))}
        fields = {name: each for name, each in fields.items() if each.leaf_type or each.path not in parents}
        return replace(self, names=tuple(fields), fields=tuple(fields.values()))

    def format_location(self, row: int) -> str:
        return f"{self.file.path}, {'record' if self.is_document else 'line'} {row}"

    @property
    def is_splittable(self) -> bool:
        return not self.is_document and text.is_seekable(self.file, self.encoding)

    def estimate_size(self, names: Sequence[str]) -> int:
        return text.estimate_uncompressed_size(self.file)

    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        for lines, block in self._iter_blocks(sample, file_range):
            yield partial(self._load_chunk, names, lines, block)

    def _iter_blocks(self, sample: bool, file_range: FileRange = None) -> Iterator[tuple[range, bytes]]:
        find_end = (lambda _: 0) if self.is_document else text.find_last_line_end
        return text.iter_blocks(self.file, self.encoding, sample, find_end, byte_range=file_range)

    def _parse_json(self, line: int, data: bytes) -> Any:
        """Parse one line, or a whole document to the list of its records."""
        content = data.decode().strip(" \t\n")
        try:
            if re.match(r"{\s*'", content):  # Amazon's item files of 2014 are Python literals.
                return [ast.literal_eval(content)] if self.is_document else ast.literal_eval(content)
            if not self.is_document:
                return DECODER.decode(content)
            records, end, content = [], 0, re.sub(r"\A```\w*|```\Z", "", content)
            while start := re.compile(r"\S").search(content, end):
                value, end = DECODER.raw_decode(content, start.start())
                records += value if isinstance(value, list) else [value]
            return records
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            location = f"{self.file.path}, line {line + (getattr(error, 'lineno', 1) - 1 if self.is_document else 0)}"
            cause = getattr(error, "msg", "it cannot be parsed")
            raise InputError(f"{location} is not valid JSON ({cause}). Each record must be one whole line") from None

    def _parse_records(self, lines: range, block: bytes) -> JsonRecords:
        if self.is_document:
            records = dict(enumerate(self._parse_json(1, block), 1))
        else:
            numbered = enumerate(block.split(b"\n"), lines.start)
            non_data = re.compile(text.NON_DATA_LINE_PATTERN.encode())
            records = {number: self._parse_json(number, line) for number, line in numbered if not non_data.match(line)}
        for number, record in records.items():
            if not isinstance(record, dict):
                raise InputError(f"{self.format_location(number)} is not a JSON object")
        return records

    def _find_records_with_unseen_keys(self, lines: range, block: bytes) -> JsonRecords:
        """Parse only the records that may have a key that would change how the columns are resolved."""
        keys = self.resolver.find_unseen_keys(self.names)
        known = {normalize_column_name(key) for name in self.names for key in name.split(".")}
        indices = [
            *self._find_lines(block, [key for key in keys if key not in known]),
            *self._find_lines(block, [key for key in keys if key in known], MAX_RECHECKED_RECORDS),
        ]
        texts = block.split(b"\n") if indices else []
        return {n: record for at in sorted(indices) for n, record in self._parse_records(lines[at:], texts[at]).items()}

    @staticmethod
    def _find_lines(block: bytes, keys: Collection[str], limit: int | None = None) -> list[int]:
        search = partial(pc.match_substring_regex, options=_get_key_pattern(tuple(keys)))
        if not keys or not search(pa.scalar(block, pa.string())).as_py():
            return []
        indices = pc.indices_nonzero(search(pa.array(block.split(b"\n"), pa.string()))).to_pylist()
        return indices[:: 1 + len(indices) // limit] if limit else indices

    def _check_keys(self, lines: range, block: bytes) -> None:
        """Raise if `block` has a column that the driver did not see."""
        expected = self.resolver.match_columns(self.names)
        for number, record in self._find_records_with_unseen_keys(lines, block).items():
            for column, names in self.resolver.match_columns(self._add_fields([record], nulls=False).names).items():
                for name in set(names).difference(expected.get(column, ())):
                    raise InputError(
                        f"{self.format_location(number)}: the key {name!r} first appears here, after the sample. "
                        f"To read it, {format_setting(column, name)}; otherwise set another name or none"
                    )

    def _load_chunk(self, names: Sequence[str], lines: range, block: bytes) -> RawChunk:
        if not self.is_scanned:
            self._check_keys(lines, block)
        fields = {name: self.fields[self.names.index(name)] for name in names}
        chunk = None if self.is_document else self._parse_with_arrow(fields, lines, block)
        if chunk:
            return chunk
        records = self._parse_records(lines, block)
        columns = {name: self._extract_column(name, each.path, records) for name, each in fields.items()}
        return pa.array(list(records), pa.int64()), columns

    def _parse_with_arrow(self, fields: dict[str, JsonField], lines: range, block: bytes) -> RawChunk | None:
        """Return None if the values do not have the inferred types, or if a float would change an id."""
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            table = pyarrow.json.read_json(pa.BufferReader(block), options, _get_parse_options(tuple(fields.values())))
            numbers = np.arange(lines.start, lines.stop)
            if len(table) < len(lines):
                ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
                numbers = numbers[np.diff(ends, prepend=-1) > 1]
            columns = {name: get_field(table[x.path[0]].combine_chunks(), x.path[1:]) for name, x in fields.items()}
            matches = self.resolver.match_columns(self.names)
            ids = (columns[name] for column in c.ID_COLUMNS for name in matches.get(column, ()) if name in columns)
            if len(table) == len(numbers) and not any(map(_has_inexact_floats, ids)):
                return pa.array(numbers), columns
        return None

    def _extract_column(self, name: str, path: FieldPath, records: JsonRecords) -> pa.Array:
        values = []
        for number, record in records.items():
            try:
                values.append(_extract_value(record, path))
            except TypeError, RecursionError:
                raise InputError(
                    f"{self.format_location(number)}: {name} is nested, not text or a number: "
                    f"name one of its fields, as in {name}.id"
                ) from None
        depths = {_get_depth(value) for value in values if value is not None}
        if self.resolver.is_catalog and len(path) == 1 and 0 in depths:
            # Beside names joined by a separator, a list of categories is parsed from its printed form.
            return pa.array(map(format_value, values), pa.string())
        depth, data_type = max(depths, default=0), pa.string()
        if depth > MAX_DEPTH:
            raise InputError(f"{self.file.path}: {name} has more than the limit of {MAX_DEPTH} levels of lists")
        for _ in range(depth):
            data_type = pa.list_(data_type)
        return pa.array([_pad_depth(value, depth) for value in values], data_type)
