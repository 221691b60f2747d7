"""What the tests need that Python 3.9 lacks."""


def zip_exactly(*columns):
    """As `zip(..., strict=True)`."""
    columns = [list(column) for column in columns]
    assert len(set(map(len, columns))) == 1, "the columns differ in length"
    return zip(*columns)
