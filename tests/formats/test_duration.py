import pytest

from gpuvigil.core.errors import InputError
from gpuvigil.formats.duration import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("30s", 30), ("1.5m", 90), ("1m30s", 90), (" 1h ", 3600), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "-1s", "s", "5 minutes", "1e3s", "nans", "1,5s"])
def test_what_is_no_duration(text):
    with pytest.raises(InputError, match="give a unit"):
        parse_duration(text)
