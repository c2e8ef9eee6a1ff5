"""The `origin` of a reject: its file, and its line or row number."""


def format_origin(prefix: str, first_number: int, row_index: int) -> str:
    """Return the origin of row `row_index` of a batch whose first row is `first_number`."""
    return f"{prefix}{first_number + row_index}"
