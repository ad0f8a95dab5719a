"""Points as a .csv: one to a row, under a row of column names or none."""

import csv
import io
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bures_ops import atomic
from gan.data.reading import blaming
from gan.data.sets import Rows

_TEXT_MARK = "'"  # a spreadsheet takes no cell that starts with it for a formula or a number


def read(path: Path, header: bool | None) -> Rows:
    with blaming(path):
        lines = _lines(path)
        start, first = next(lines, (0, []))
        named = [not _is_number(cell) for cell in first]
        has_names = any(named) if header is None else header
        names = [cell.removeprefix(_TEXT_MARK) for cell in first] if has_names else None
        values = array("d")
        for line, cells in lines:
            if len(cells) > len(first):
                raise ValueError(
                    f"line {line} has {len(cells)} cells and line {start} has {len(first)}. Each row needs "
                    "one for every column, with no title or notes around the table and no decimal commas"
                )
            cells += [""] * (len(first) - len(cells))
            values.extend(_numbers(line, cells, names if header or all(named) else None))
        if not values:
            raise ValueError("it has fewer than two rows")
        rows = np.frombuffer(values).reshape(-1, len(first))
        if header is None and not _is_plain(first, rows):
            raise ValueError(f"line {start} may be column names or a point. Give --header or --no-header")
        if names and "" in names:
            raise ValueError(
                f"column {names.index('') + 1} has no name on line {start}. If it numbers the rows, delete it"
            )
        return Rows(rows if names else np.vstack([_numbers(start, first, None), rows]), names)


def _is_plain(first: list[str], rows: NDArray) -> bool:
    """Whether the first row can only be names, or only be a point."""
    if not any(map(_is_number, first)):
        return len(set(first)) == len(first)  # NA,NA is a gap
    if not all(map(_is_number, first)):
        return False
    point, low, high = np.array(first, dtype=float), rows.min(0), rows.max(0)
    # Years and wavelengths lie far from the values below them, and pandas counts its columns from 0.
    is_far = len(rows) >= 8 and bool((np.maximum(low - point, point - high) > high - low).any())
    counts_up = bool((np.diff(point) == 1).all()) and len(first) > (1 if first[0] == "0" else 2)
    return not (is_far or counts_up)


def write(path: Path, columns: list[str] | None, batches: Iterable[NDArray]) -> None:
    with atomic.replacing(path) as stream:
        # Without a byte-order mark, Excel misreads all but ASCII.
        encoding = "utf-8" if "".join(columns or []).isascii() else "utf-8-sig"
        text = io.TextIOWrapper(stream, encoding, newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        if columns:
            writer.writerow(map(_as_text, columns))
        for batch in batches:
            writer.writerows(batch.tolist())
        text.detach()


def _as_text(name: str) -> str:
    is_text = name[0] not in "=+-@' \t\r\n" and any(map(str.isalpha, name)) and not _is_number(name)
    return name if is_text else _TEXT_MARK + name


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers, and without empty cells at their ends."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as text:
            # Names can hold any sign, and line breaks. The last of the first lines is numbers.
            numbers = "".join([*islice(filter(str.strip, text), 200)][-1:])
            text.seek(0)
            reader = csv.reader(text, delimiter=next((sign for sign in "\t;" if sign in numbers), ","))
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
    except (UnicodeDecodeError, csv.Error):
        raise ValueError("it is not a table in UTF-8 text. Save it as CSV UTF-8") from None


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False


def _numbers(line: int, cells: list[str], names: list[str] | None) -> list[float]:
    with suppress(ValueError):
        if all(map(math.isfinite, numbers := list(map(float, cells)))):
            return numbers
    index, cell = next(each for each in enumerate(cells) if not _is_number(each[1]))
    column = repr(names[index][:80]) if names else index + 1
    cure = "Delete any text column, title or notes, and fill or delete rows with gaps"
    if re.fullmatch(r"[-+\d.,\seE]+", cell) and re.search(r"\d[,\s]+-?\d", cell):
        cure = "Write 1234.5 with no decimal comma or grouping, and put commas between the columns"
    raise ValueError(f"column {column} has {cell[:40]!r} on line {line}, which is no number. {cure}")
