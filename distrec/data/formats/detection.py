"""File format detection."""

import re
from dataclasses import dataclass, field, replace

from distrec.config.reading import ParsingConfig
from distrec.core.errors import InputError
from distrec.data.formats import text
from distrec.data.formats.base import TableSource
from distrec.data.formats.columnar import ParquetSource
from distrec.data.formats.delimited import CsvSource
from distrec.data.formats.excel import open_workbook
from distrec.data.formats.json_lines import JsonSource
from distrec.data.schema.column_resolver import ColumnResolver
from distrec.data.sources.listing import FileInfo

UNSUPPORTED_EXTENSION_PATTERN = r"\.(xls|ods|orc|avro|feather|arrow|pkl|tar|tar\.gz|tgz)$"
SIGNATURE_ERRORS = {
    b"\x1f\x8b": "compressed with gzip: end its name in .gz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard: end its name in .zst, or unpack it",
    b"PK\x03\x04": "a spreadsheet or a zip archive: end its name in .xlsx or .zip",
}


@dataclass(frozen=True)
class FormatDetector:
    """Opens the files of one input, whose estimated uncompressed size is `input_size`."""

    resolver: ColumnResolver
    read: ParsingConfig
    input_size: int
    _csv_templates: dict[tuple[bytes, bytes], CsvSource] = field(default_factory=dict)

    def open_file(self, file: FileInfo) -> list[TableSource]:
        """Detect the format of `file` by its extension and first bytes. An empty text file has no source."""
        name = file.path.lower()
        if re.search(UNSUPPORTED_EXTENSION_PATTERN, name):
            raise InputError(f"{file.path}: this format is not read: save it as CSV, JSON Lines, Parquet or .xlsx")
        if name.endswith((".xlsx", ".xlsm")):
            return open_workbook(file, self.resolver, self.read)
        # pandas users name Parquet files with compressed columns x.parquet.gz.
        if name.removesuffix(".gz").endswith((".parquet", ".pq")):
            return [ParquetSource.from_file(file)]
        with text.open_text(file, self.read.encoding) as stream:
            start = stream.read(text.SAMPLE_BYTES).removeprefix(text.BOM).lstrip()
        if not start:
            return []
        if start.startswith(b"PAR1\x15"):
            return [ParquetSource.from_file(file)]
        for signature, problem in SIGNATURE_ERRORS.items():
            if start.startswith(signature):
                raise InputError(f"{file.path} is {problem}")
        if b"\0" in start[:4]:
            raise text.build_encoding_error(file.path, self.read.encoding)
        if re.search(r"\.(json|jsonl|ndjson)(\.\w{2,3})?$", name) or re.match(rb"\[?\s*{\s*[\"']", start):
            return [JsonSource.from_file(file, self.resolver, self.read, start, self.input_size)]
        return [self._open_csv(file, start)]

    def _open_csv(self, file: FileInfo, start: bytes) -> CsvSource:
        """Reuse the dialect of an earlier file with the same header and the same delimiters in its first row."""
        header, first_row, *_ = (*start.split(b"\n", 2), b"")
        key = header, re.sub(rb"[^,;\t|]+", b"x", first_row)
        is_reusable = b'\\"' not in start and b"--" not in first_row
        if is_reusable and key in self._csv_templates:
            return replace(self._csv_templates[key], file=file)
        source = CsvSource.from_file(file, self.resolver, self.read, start)
        if is_reusable and source.skip_lines == 1:
            self._csv_templates[key] = source
        return source
