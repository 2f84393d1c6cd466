"""Tables in Markdown, for the benchmark and the GPU check. The latter must import without SciPy."""


def table(rows: list[dict[str, str]]) -> list[str]:
    """Return the lines of a table. A column that is empty in every row is left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return ["| " + " | ".join(cells) + " |" for cells in lines]
