"""Find the header and the rows in a text file or a workbook."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from netvlad.errors import InputError
from netvlad.places import exports
from netvlad.places.columns import COLUMNS, find_columns, missing_columns
from netvlad.places.exports import is_image
from netvlad.places.sheet import Sheet

log = logging.getLogger(__name__)

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
SEPARATORS = ",;\t|"  # and, failing those, spaces
HEADER_SEARCH_ROWS = 50  # exports put titles and comments above the header
OPTIONAL_IN_A_SHEET = ("time", "date", "heading", "session", "sequence", "place")
Rows = Iterable[tuple[int | str, list[str]]]  # each with its line number


def read_sheet(path: Path, key: str = "path") -> Sheet:
    """The columns under the first row that names a position and `key`: the image's path, or a track's time.

    A workbook's sheets are joined.
    """
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    try:
        sheet = _read_workbook(path, key) if path.suffix.lower() in WORKBOOKS else _read_text(path, key)
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Look for a quote that is never closed.") from error
    if not sheet.lines:
        raise InputError(f"{path} has no rows under its header.")
    return sheet


def _decode_lines(path: Path) -> list[str]:
    from charset_normalizer import from_path

    # The first that decodes is right; a guess by language would misread short UTF-8 files.
    readings = from_path(path, cp_isolation=ENCODINGS, threshold=math.inf)
    text = str(min(readings, key=lambda reading: ENCODINGS.index(reading.encoding), default=""))
    return io.StringIO(text, newline=None).readlines()


def _read_text(path: Path, key: str) -> Sheet:
    """Try each separator on the top of the file, until one gives a header."""
    if path.suffix == ".bin":
        raise InputError(f"{path} is not a table. Convert a COLMAP model with model_converter --output_type TXT.")
    lines = _decode_lines(path)
    top = lines[:HEADER_SEARCH_ROWS]
    if key == "path" and exports.COLMAP_HEADER.search("".join(top)):
        return _collect(path, ["name", "x", "y", "z"], exports.colmap_cameras(path, lines))
    tops = {separator: list(_cells(top, separator)) for separator in SEPARATORS}
    # Between spaces, a header's `#` or `(unit)` is no column of its own.
    tops[" "] = list(_cells((re.sub(r"^#\s+|\s+(?=[(\[])", "", line) for line in top), " "))
    projection = exports.projection_in(top)

    def rows_from(start: int, separator: str) -> Rows:
        return islice(enumerate(_cells(lines, separator), 1), start, None)

    for separator, rows in tops.items():
        at = _header_row(rows, key)
        if at is not None:
            below = "".join(line for line in top[at + 1 :] if not line.startswith("#"))
            if top[at].startswith("#") and separator not in below:  # Metashape puts commas in this header only
                separator = "\t" if "\t" in below else " "
            return _collect(path, rows[at], rows_from(at + 1, separator), projection, key)
    if key != "path":
        raise _no_header(path, tops.values(), key)

    # Some tools write no header, and start each row with an image's name.
    for separator, rows in tops.items():
        first = next((at for at, row in enumerate(rows) if len(row) > 2 and is_image(row[0])), None)
        # Any other line above the first image may be a header that we do not know, and that must not be overruled.
        if first is None or any(line.strip() and not exports.projection_in([line]) for line in top[:first]):
            continue
        header = exports.implied_header([row for row in rows[first:] if len(row) > 1], projection)
        if header:
            return _collect(path, header, rows_from(first, separator), projection)
    raise _no_header(path, tops.values(), key)


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":  # any run of blanks separates
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _cell_text(cell: object) -> str:
    """A workbook holds whole numbers as floats."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _read_workbook(path: Path, key: str) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path)
    except CalamineError as error:
        raise InputError(f"Cannot read {path}: {error}. Save it again as .xlsx or .csv.") from error
    sheets: list[Sheet] = []
    header: list[str] = []
    tops = []
    for name in book.sheet_names:
        cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        rows = [list(map(_cell_text, row)) for row in cells]
        tops.append(rows[:HEADER_SEARCH_ROWS])
        at = _header_row(tops[-1], key)
        if at is not None:
            header = rows[at]
        elif sheets and rows and _continues(sheets[-1], rows[0]):
            at = -1  # the header of the sheet before serves
        else:
            if any(is_image(cell) for row in tops[-1] for cell in row):
                log.warning("Note: sheet '%s' of %s is not read: no header names a path and a position.", name, path)
            continue
        suffix = f" of sheet '{name}'" if len(book.sheet_names) > 1 else ""
        body = ((f"{index + 1}{suffix}", rows[index]) for index in range(at + 1, len(rows)))
        sheets.append(_collect(path, header, body, key=key))
    if not sheets:
        raise _no_header(path, tops, key)
    for sheet in sheets[1:]:
        _append(sheets[0], sheet)
    return sheets[0]


def _continues(sheet: Sheet, row: list[str]) -> bool:
    """Whether a worksheet with no header starts with a row like those of the one before."""
    cells = {name: row[header.at] for name, header in sheet.headers.items() if header.at < len(row)}
    return is_image(cells.get("path", "")) and bool(re.search(r"\d", cells.get("latitude") or cells.get("y", "")))


def _append(sheet: Sheet, more: Sheet) -> None:
    """Add another worksheet's rows. Those that only repeat an earlier sheet are left out."""
    if not more.lines:
        return
    for name in dict.fromkeys([*sheet.columns, *more.columns]):
        notes = {part.headers[name].notes if name in part else None for part in (sheet, more)}
        if len(notes) > 1 and not (None in notes and name in OPTIONAL_IN_A_SHEET):
            raise InputError(
                f"{sheet.path}: from line {more.lines[0]}, the {name} column is missing, new or in another unit. "
                "Give every sheet the same headers."
            )
        sheet.headers.setdefault(name, more.headers.get(name) or sheet.headers[name])
        for part in (sheet, more):
            part.columns.setdefault(name, [""] * len(part.lines))
    earlier = set(zip(*sheet.columns.values(), strict=True))
    rows = zip(*(more.columns[name] for name in sheet.columns), strict=True)
    more = more.only([row for row, cells in enumerate(rows) if cells not in earlier])
    sheet.lines += more.lines
    for name, column in sheet.columns.items():
        column += more.columns[name]


def _header_row(rows: Sequence[list[str]], key: str) -> int | None:
    return next((at for at, row in enumerate(rows) if not missing_columns(find_columns(row, key), key)), None)


def _no_header(path: Path, readings: Iterable[Sequence[list[str]]], key: str) -> InputError:
    """The error that says which columns the likeliest header lacks, and what it has."""
    candidates = []
    for rows in readings:
        candidates += [(line, row) for line, row in enumerate(rows, 1) if "".join(row).strip()]
    if not candidates:
        return InputError(f"{path} is empty, or is not text in UTF-8, UTF-16 or Windows-1252.")
    # The most known columns; among equals, the earliest line and then the most cells.
    line, row = max(candidates, key=lambda item: (len(find_columns(item[1], key)), -item[0], len(item[1])))
    found = find_columns(row, key)
    cells = ", ".join(cell.strip() for cell in row)[:300]
    if not found:
        return InputError(
            f"{path} has no header row that names a {key} and a position. Line {line} has: {cells}. Start the file "
            f"with a line that names the columns in their order, such as {key},latitude,longitude or {key},x,y "
            "(in metres)."
        )
    missing = missing_columns(found, key)
    names = "; ".join(f"{name}: {', '.join(COLUMNS[name].spellings.split()[:6])}" for name in missing)
    needs = "a time, with latitude and longitude or x and y"
    if key == "path":
        needs = "an image's path, with latitude and longitude or x and y, or with a place label"
    return InputError(
        f"{path} has no {' or '.join(missing)} column. Line {line} has: {cells}; and no header row names more. "
        f"Each row needs {needs}. Known names for {names}."
    )


def _collect(path: Path, header: list[str], rows: Rows, projection: str = "", key: str = "path") -> Sheet:
    """The known columns of the rows under a header, without blank rows, comments and repeats of the header."""
    headers = find_columns(header, key)
    if twice := [found.spelling for found in headers.values() if found.repeated]:
        raise InputError(f"{path} has two columns named {twice[0]}. Rename or remove one.")
    sheet = Sheet(path, headers, {name: [] for name in headers}, projection=projection)
    targets = [(sheet.columns[name].append, found.at) for name, found in headers.items()]
    # A name may start with #. Such a row differs from a comment by having a position, or else a place.
    north = headers.get("latitude") or headers.get("y")
    needed, filled = (north.at, r"\d") if north else (headers["place"].at, r"\S")
    for line, row in rows:
        if row == header or not "".join(row).strip():
            continue
        if row[0][:1] == "#" and (row[0] == "#" or not re.search(filled, "".join(row[needed : needed + 1]))):
            continue  # a comment, or Metashape's total error
        if len(row) > len(header) and "".join(row[len(header) :]).strip():
            raise InputError(
                f"{path}, line {line}: there are more cells than headers. "
                "Put quotes around cells that hold the separator, such as numbers with a decimal comma."
            )
        if len(row) < len(header):
            row += [""] * (len(header) - len(row))
        sheet.lines.append(line)
        for append, at in targets:
            append(row[at].strip())
    return sheet
