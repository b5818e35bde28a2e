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
HEADER_SEARCH_ROWS = 50
Rows = Iterable[tuple[int | str, list[str]]]  # each with its line number


def read_sheet(path: Path) -> Sheet:
    """The columns under the first row that names a path and a position. A workbook's sheets are joined."""
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    try:
        sheet = _read_workbook(path) if path.suffix.lower() in WORKBOOKS else _read_text(path)
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Look for a quote that is never closed.") from error
    if not sheet.lines:
        raise InputError(f"{path} has no rows under its header.")
    return sheet


def _read_text(path: Path) -> Sheet:
    from charset_normalizer import from_path

    # The first that decodes is right; a guess by language would misread short UTF-8 files.
    readings = from_path(path, cp_isolation=ENCODINGS, threshold=math.inf)
    text = str(min(readings, key=lambda reading: ENCODINGS.index(reading.encoding), default=""))
    lines = io.StringIO(text, newline=None).readlines()
    top = lines[:HEADER_SEARCH_ROWS]
    if path.suffix == ".bin":
        raise InputError(f"{path} is not a table. Convert a COLMAP model with model_converter --output_type TXT.")
    if exports.COLMAP_HEADER.search("".join(top)):
        return _collect(path, ["name", "x", "y", "z"], exports.colmap_cameras(path, lines))
    tops = {separator: list(_cells(top, separator)) for separator in SEPARATORS}
    # Between spaces, a header's `#` or `(unit)` is no column of its own.
    tops[" "] = list(_cells((re.sub(r"^#\s+|\s+(?=[(\[])", "", line) for line in top), " "))
    projection = exports.projection_in(top)
    for separator, rows in tops.items():
        if (at := _header_row(rows)) is not None:
            below = "".join(line for line in top[at + 1 :] if not line.startswith("#"))
            if top[at].startswith("#") and separator not in below:  # Metashape puts commas in this header only
                separator = "\t" if "\t" in below else " "
            body = islice(enumerate(_cells(lines, separator), 1), at + 1, None)
            return _collect(path, rows[at], body, projection)
    for separator, rows in tops.items():
        first = next((at for at, row in enumerate(rows) if len(row) > 2 and is_image(row[0])), None)
        # Any other line above the first image may be a header that we do not know, and that must not be overruled.
        if first is not None and not any(line.strip() and not exports.projection_in([line]) for line in top[:first]):
            header = exports.implied_header([row for row in rows[first:] if len(row) > 1], projection)
            if header:
                body = islice(enumerate(_cells(lines, separator), 1), first, None)
                return _collect(path, header, body, projection)
    raise _no_header(path, tops.values())


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":  # any run of blanks separates
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _read_workbook(path: Path) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path)
    except CalamineError as error:
        raise InputError(f"Cannot read {path}: {error}. Save it again as .xlsx or .csv.") from error
    sheets: list[Sheet] = []
    tops, header = [], list[str]()
    for name in book.sheet_names:
        cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        rows = [[str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in row] for row in cells]
        tops.append(rows[:HEADER_SEARCH_ROWS])
        if (at := _header_row(tops[-1])) is not None:
            header = rows[at]
        elif sheets and rows and _continues(sheets[-1], rows[0]):
            at = -1
        else:
            if any(is_image(cell) for row in tops[-1] for cell in row):
                log.warning("Note: sheet '%s' of %s is not read: no header names a path and a position.", name, path)
            continue
        suffix = f" of sheet '{name}'" if len(book.sheet_names) > 1 else ""
        sheets.append(_collect(path, header, ((f"{n + 1}{suffix}", rows[n]) for n in range(at + 1, len(rows)))))
    if not sheets:
        raise _no_header(path, tops)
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
        if len(notes) > 1 and not (None in notes and name in ("time", "date", "heading", "session", "sequence")):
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


def _header_row(rows: Sequence[list[str]]) -> int | None:
    return next((at for at, row in enumerate(rows) if not missing_columns(find_columns(row))), None)


def _no_header(path: Path, readings: Iterable[Sequence[list[str]]]) -> InputError:
    """Says which columns the likeliest header lacks, and what it has."""
    rows = [(line, row) for rows in readings for line, row in enumerate(rows, 1) if "".join(row).strip()]
    if not rows:
        return InputError(f"{path} is empty, or is not text in UTF-8, UTF-16 or Windows-1252.")
    line, row = max(rows, key=lambda item: (len(find_columns(item[1])), -item[0], len(item[1])))
    found = find_columns(row)
    cells = ", ".join(cell.strip() for cell in row)[:300]
    if not found:
        return InputError(
            f"{path} has no header row that names a path and a position. Line {line} has: {cells}. Start the file with "
            "a line that names the columns in their order, such as path,latitude,longitude or path,x,y (in metres)."
        )
    missing = missing_columns(found)
    names = "; ".join(f"{name}: {', '.join(COLUMNS[name].spellings.split()[:6])}" for name in missing)
    return InputError(
        f"{path} has no {' or '.join(missing)} column. Line {line} has: {cells}; and no header row names more. "
        f"Each row needs an image's path, with latitude and longitude or x and y. Known names for {names}."
    )


def _collect(path: Path, header: list[str], rows: Rows, projection: str = "") -> Sheet:
    headers = find_columns(header)
    if twice := [found.spelling for found in headers.values() if found.repeated]:
        raise InputError(f"{path} has two columns named {twice[0]}. Rename or remove one.")
    sheet = Sheet(path, headers, {name: [] for name in headers}, projection=projection)
    targets = [(sheet.columns[name].append, found.at) for name, found in headers.items()]
    north = (headers.get("latitude") or headers["y"]).at
    for line, row in rows:
        if row == header or not "".join(row).strip():
            continue
        if row[0][:1] == "#" and (row[0] == "#" or not re.search(r"\d", "".join(row[north : north + 1]))):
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
