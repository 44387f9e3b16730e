"""Tables as plain text."""

from collections.abc import Iterable


def table(rows: Iterable[Iterable[str]], align: str = "<>") -> str:
    """`align` has < or > for each column, and its last holds for the rest.

    A cell with a line break or a control character is quoted, so that it cannot pass for a row.
    """
    cells = [[x if x.isprintable() else repr(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{align[min(k, len(align) - 1)]}{width}" for k, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)
