"""Times as people type them."""

from datetime import UTC, datetime

import pytest

from capq.cli import moments

NOW = datetime(2027, 1, 6, 14, 30, tzinfo=UTC).timestamp()  # A Wednesday.


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2026", "2026-01-01 00:00"),
        ("2027-01", "2027-01-01 00:00"),
        ("2027-1-4", "2027-01-04 00:00"),
        ("20270104", "2027-01-04 00:00"),
        ("2027-01-04T09:15", "2027-01-04 09:15"),
        ("2027-01-04 09:15 UTC", "2027-01-04 09:15"),
        ("2027-01-04t09:15:00.5z", "2027-01-04 09:15"),
        ("2027-01-04T01:00+02:00", "2027-01-03 23:00"),
        ("now", "2027-01-06 14:30"),
        ("24h", "2027-01-05 14:30"),
        ("7d", "2026-12-30 14:30"),
        ("2w", "2026-12-23 14:30"),
        ("99999d", "1970-01-01 00:00"),
        ("Today", "2027-01-06 00:00"),
        ("yesterday", "2027-01-05 00:00"),
        ("this-week", "2027-01-04 00:00"),
        ("last week", "2026-12-28 00:00"),
        ("last-month", "2026-12-01 00:00"),
    ],
)
def test_an_end_of_a_span(typed, meant):
    assert moments.shown(moments.past(typed, NOW)) == meant


def test_an_expiry_lies_ahead_and_only_never_is_never():
    assert moments.expiry("90d", NOW) == NOW + 90 * 86400
    assert moments.expiry("never", NOW) == moments.NEVER != moments.expiry("1970-01-01", NOW)


@pytest.mark.parametrize(
    "typed",
    ["", "7", "3600", "-7d", "2027-13", "2027-02-30", "0000-01", "9999-12", "01/04/2027", "9" * 30 + "d"],
)
def test_what_is_no_time_is_refused(typed):
    with pytest.raises(ValueError, match="expected a time"):
        moments.expiry(typed, NOW)
