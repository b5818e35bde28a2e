"""Cells from a CSV, TSV or spreadsheet file, as people really save them."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from netvlad.errors import InputError
from netvlad.files import FORMULA_STARTS

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
HEADER_SEARCH_ROWS = 50
BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


@dataclass
class Sheet:
    path: Path
    columns: dict[str, list[str]]
    lines: list[int]  # where each row stands in the file
    headers: dict[str, str]  # each column's own spelling

    def fail(self, column: str, row: int, advice: str) -> NoReturn:
        value = self.columns[column][row]
        raise InputError(f"{self.path}, line {self.lines[row]}: {self.headers[column]} is '{value}'. {advice}")

    def texts(self, column: str) -> list[str]:
        """Without the apostrophe that keeps a cell from being run as a formula."""
        return [c[1:] if c[:1] == "'" and c[1:].startswith(FORMULA_STARTS) else c for c in self.columns[column]]

    def choices(self, column: str, words: Mapping[str, object]) -> np.ndarray:
        try:
            return np.array([words[cell.lower()] for cell in self.columns[column]])
        except KeyError as error:
            row = [cell.lower() for cell in self.columns[column]].index(error.args[0])
            self.fail(column, row, f"Write one of: {', '.join(filter(None, words))}.")

    def numbers(self, names: Sequence[str], small: bool = False, optional: bool = False) -> np.ndarray:
        """(n, len(names)). `small` numbers are below 1,000, so a comma in them is a decimal mark."""
        try:
            values = np.array([list(map(float, self.columns[name])) for name in names]).T
        except ValueError:
            mark = self._decimal_mark(names, small)
            values = np.array([[_number(cell, mark) for cell in self.columns[name]] for name in names]).T
        for row, place in np.argwhere(~np.isfinite(values)):
            if not (optional and self.columns[names[place]][row].lower() in BLANKS):
                self.fail(names[place], row, "Write a number, or remove the row.")
        return values

    def _decimal_mark(self, names: Sequence[str], small: bool) -> str:
        doubt = None
        for name in names:
            for row, cell in enumerate(self.columns[name]):
                marks = re.findall(r"[.,]", cell)
                if len(marks) > 1:
                    return marks[-1] if marks[0] != marks[-1] else ".,".replace(marks[0], "")
                if marks and (small or not re.fullmatch(r"\D?[1-9]\d{0,2}[.,]\d{3}\D*", cell)):
                    return marks[0]
                if marks == [","]:
                    doubt = doubt or (name, row)
        if doubt:
            self.fail(*doubt, "The comma may mark decimals or thousands. Save the numbers with a decimal point.")
        return "."


def _number(cell: str, mark: str) -> float:
    """Reads grouped digits, units, hemispheres, and degrees with minutes and seconds. NaN for anything else."""
    text = cell.strip("'").replace("\N{MINUS SIGN}", "-").upper()
    group = re.escape(".,".replace(mark, ""))
    if re.match(rf"[-+]?\d{{1,3}}([{group}\s'\u2019]\d{{3}})+(?!\d)", text):
        text = re.sub(rf"[{group}\s'\u2019](?=\d{{3}})", "", text)
    part = r"(\d*\.?\d+(?:E[-+]?\d+)?)"
    found = re.fullmatch(
        rf"([NSEW+-]?)\s*{part}\s*(?:M|(?:°|DEG)\s*(?:{part}['\u2032]\s*(?:{part}[\"\u2033]?)?)?)?\s*([NSEW]?)",
        text.replace(mark, "."),
    )
    if not found:
        return np.nan
    value = sum(float(number or 0) / 60**place for place, number in enumerate(found.groups()[1:4]))
    return -value if {found[1], found[5]} & {"-", "S", "W"} else value


def read_sheet(
    path: Path, spellings: Mapping[str, Sequence[str]], complete: Callable[[set[str]], bool], needs: str
) -> Sheet:
    """The columns under the first row whose known headers are `complete`. `needs` says what that takes."""
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    try:
        for rows in _readings(path):
            numbered = enumerate(rows, 1)
            for _, header in islice(numbered, HEADER_SEARCH_ROWS):
                places = _find_columns(header, spellings, path)
                if complete(set(places)):
                    return _collect(path, header, places, numbered)
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Look for a quote that is never closed.") from error
    raise InputError(f"{path} has no header row that names {needs}.")


def _readings(path: Path) -> Iterator[Iterable[list[str]]]:
    """The rows of each worksheet, or of the text under each separator."""
    if path.suffix.lower() in WORKBOOKS:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            book = CalamineWorkbook.from_path(path)
        except CalamineError as error:
            raise InputError(f"Cannot read {path}: {error}. Save it again as .xlsx or .csv.") from error
        for name in book.sheet_names:
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            yield ([str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in row] for row in rows)
    else:
        from charset_normalizer import from_path

        # The first that decodes is right; a guess by language would misread short UTF-8 files.
        readings = from_path(path, cp_isolation=ENCODINGS, threshold=math.inf)
        text = str(min(readings, key=lambda reading: ENCODINGS.index(reading.encoding), default=""))
        for separator in ",;\t|":
            yield csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)


def _find_columns(header: list[str], spellings: Mapping[str, Sequence[str]], path: Path) -> dict[str, int]:
    """`GPS Latitude (deg)` reads as `gpslatitude`. Of two spellings of one column, the earlier listed wins."""
    keys = [re.sub(r"[(\[].*|[ _](deg|degrees|m)$|[\W_]", "", cell.strip().lower()) for cell in header]
    found = {name: next((word for word in words if word in keys), "") for name, words in spellings.items()}
    if twice := [word for word in found.values() if word and keys.count(word) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Rename or remove one.")
    return {name: keys.index(word) for name, word in found.items() if word}


def _collect(path: Path, header: list[str], places: dict[str, int], rows: Iterable[tuple[int, list[str]]]) -> Sheet:
    sheet = Sheet(path, {name: [] for name in places}, [], {name: header[at] for name, at in places.items()})
    targets = [(sheet.columns[name].append, at) for name, at in places.items()]
    for line, row in rows:
        if row == header or not "".join(row).strip():
            continue
        if len(row) > len(header) and "".join(row[len(header) :]).strip():
            raise InputError(
                f"{path}, line {line}: there are more cells than headers. "
                "Put quotes around cells that hold the separator, such as numbers with a decimal comma."
            )
        row += [""] * (len(header) - len(row))
        sheet.lines.append(line)
        for append, at in targets:
            append(row[at].strip())
    if not sheet.lines:
        raise InputError(f"{path} has no rows under its header.")
    return sheet
