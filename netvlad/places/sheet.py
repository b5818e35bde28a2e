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
        """The sheet without its other rows."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def describe(self, column: str, row: int) -> str:
        """A cell and its place, for a message."""
        return f"line {self.lines[row]}: {self.headers[column].text} is '{self.columns[column][row]}'"

    def fail(self, column: str, row: int, advice: str) -> NoReturn:
        """Refuse the table because of one cell."""
        raise InputError(f"{self.path}, {self.describe(column, row)}. {advice}")

    def texts(self, column: str) -> list[str]:
        """Without the apostrophe that keeps a cell from being run as a formula."""
        return [c[1:] if c[:1] == "'" and c[1:].startswith(FORMULA_STARTS) else c for c in self.columns[column]]

    def filled(self, column: str) -> list[str]:
        """With an empty text for `NA` and its like."""
        cells = self.columns[column]
        return cells if BLANKS.isdisjoint(map(str.lower, cells)) else ["" if c.lower() in BLANKS else c for c in cells]

    def choices(self, column: str, words: Mapping[str, object]) -> np.ndarray:
        """What each cell's word stands for."""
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
        for row, place in np.argwhere(~np.isfinite(values)):
            if strict and self.columns[names[place]][row].lower() not in BLANKS:
                self.fail(names[place], row, "Write a number, or leave the cell empty.")
            values[row, place] = np.nan
        return values * [self.unit(name) or 1 for name in names]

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
    if mark == ".":
        with suppress(ValueError):
            return float(cell)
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
