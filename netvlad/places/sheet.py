"""A table's cells, and the numbers and words in them as people really write them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from netvlad.errors import InputError
from netvlad.files import FORMULA_STARTS
from netvlad.places.columns import Header, unit_of

BLANKS = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "--", "?", "no fix", "undef"])
MAYBE_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2}[.,]\d{3}\D*")  # such as 1,234
_DECIMAL = r"\d*\.?\d+(?:E[-+]?\d+)?"
NUMBER_WITH_UNIT = re.compile(  # such as 12.5 M, or 51° 30' 26" N
    rf"""(?P<before>[NSEW+-]?) \s* (?P<value>{_DECIMAL}) \s*
    (?: M | (?:°|DEG) \s* (?: (?P<minutes>{_DECIMAL}) ['\u2032] \s* (?: (?P<seconds>{_DECIMAL}) ["\u2033]? )? )? )?
    \s* (?P<after>[NSEW]?)""",
    re.VERBOSE,
)


@dataclass
class Sheet:
    """The known columns of a file, by their names in `COLUMNS`."""

    path: Path
    headers: dict[str, Header]
    columns: dict[str, list[str]]
    lines: list[int | str] = field(default_factory=list)  # where each row stands in the file
    projection: str = ""  # the coordinate system of x and y, where the file names one

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def only(self, rows: Sequence[int]) -> "Sheet":
        """The sheet with only these rows."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def describe(self, column: str, row: int) -> str:
        """A cell and its place, for a message."""
        return f"line {self.lines[row]}: {self.headers[column].text} is '{self.columns[column][row]}'"

    def fail(self, column: str, row: int, advice: str) -> NoReturn:
        """Refuse the table because of one cell."""
        raise InputError(f"{self.path}, {self.describe(column, row)}. {advice}")

    def texts(self, column: str) -> list[str]:
        """The column's cells, without the apostrophe that keeps one from being run as a formula."""
        escaped = tuple(f"'{start}" for start in FORMULA_STARTS)
        return [cell[1:] if cell.startswith(escaped) else cell for cell in self.columns[column]]

    def filled(self, column: str) -> list[str]:
        """The column's cells, with an empty text for `NA` and its like."""
        cells = self.columns[column]
        if BLANKS.isdisjoint(map(str.lower, cells)):
            return cells
        return ["" if cell.lower() in BLANKS else cell for cell in cells]

    def choices(self, column: str, words: Mapping[str, object]) -> np.ndarray:
        """The value (n,) that `words` gives each cell of the column. Any other word is refused."""
        try:
            return np.array([words[cell.lower()] for cell in self.columns[column]])
        except KeyError as error:
            row = [cell.lower() for cell in self.columns[column]].index(error.args[0])
            self.fail(column, row, f"Write one of: {', '.join(w for w in words if w not in BLANKS)}.")

    def unit(self, column: str) -> float | None:
        """The header's unit in metres, degrees or seconds, if it gives one."""
        return unit_of(column, self.headers[column], self.path)

    def numbers(self, names: Sequence[str], small: bool = False, strict: bool = True) -> np.ndarray:
        """(n, len(names)) in metres or degrees, with NaN for a blank and, unless `strict`, for any other word.

        `small` numbers are below 1,000, so a comma in them is a decimal mark.
        """
        try:
            values = np.array([list(map(float, self.columns[name])) for name in names]).T
        except ValueError:
            mark = self._decimal_mark(names, small)
            values = np.array([[_number(cell, mark) for cell in self.columns[name]] for name in names]).T
        for row, place in np.argwhere(~np.isfinite(values)).tolist():
            if strict and self.columns[names[place]][row].lower() not in BLANKS:
                self.fail(names[place], row, "Write a number, or leave the cell empty.")
            values[row, place] = np.nan
        return values * [self.unit(name) or 1 for name in names]

    def _decimal_mark(self, names: Sequence[str], small: bool) -> str:
        """Whether these columns use a decimal point or a comma, by the first cell that leaves no doubt."""
        doubtful_cell = None
        for name in names:
            for row, cell in enumerate(self.columns[name]):
                marks = re.findall(r"[.,]", cell)
                if len(marks) > 1:  # 1,234.5 ends with its decimal mark, and 1,234,567 has the other one
                    return marks[-1] if marks[0] != marks[-1] else _other_mark(marks[0])
                if marks and (small or not MAYBE_THOUSANDS.fullmatch(cell)):
                    return marks[0]
                if marks == [","] and doubtful_cell is None:
                    doubtful_cell = name, row
        if doubtful_cell:
            self.fail(
                *doubtful_cell, "The comma may mark decimals or thousands. Save the numbers with a decimal point."
            )
        return "."


def _other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def _number(cell: str, mark: str) -> float:
    """Reads grouped digits, units, hemispheres, and degrees with minutes and seconds. NaN for anything else."""
    if mark == ".":
        with suppress(ValueError):
            return float(cell)
    text = cell.strip("'").replace("\N{MINUS SIGN}", "-").upper()
    separator = rf"[{_other_mark(mark)}\s'\u2019]"  # of thousands
    if re.match(rf"[-+]?\d{{1,3}}({separator}\d{{3}})+(?!\d)", text):
        text = re.sub(rf"{separator}(?=\d{{3}})", "", text)
    found = NUMBER_WITH_UNIT.fullmatch(text.replace(mark, "."))
    if not found:
        return np.nan
    value = float(found["value"]) + float(found["minutes"] or 0) / 60 + float(found["seconds"] or 0) / 3600
    is_negative = found["before"] in ("-", "S", "W") or found["after"] in ("S", "W")
    return -value if is_negative else value
