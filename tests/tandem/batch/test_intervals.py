import pytest

from tandem.batch.questions.intervals import intervals_of

LINES = {
    "+": {"alerts": {"person": 0.7}},
    "-": {"alerts": {"person": 0.2}},
    "?": {"alerts": {"person": None}},
    "s": {"skipped": "still"},
    "S": {"skipped": "still", "alerts": {"person": 0.7}},
    "o": {"skipped": "offline"},
    "b": {"skipped": "behind"},
    "e": {"error": {}},
}


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ("-++-+", [(10, 30, "cleared"), (40, 50, None)]),
        ("s+sSssssss-s", [(10, 100, "cleared")]),
        ("+ob?eoo+-", [(0, 80, "cleared")]),
        ("+bb-", [(0, 10, "cleared")]),
        ("+oooooooS", [(0, 10, "unseen"), (80, 90, None)]),
        ("+       +", [(0, 10, "unseen"), (80, 90, None)]),
    ],
)
def test_an_alert_holds_through_still_windows_and_short_gaps(windows, expected):
    lines = [
        {"start_s": 10 * at, "end_s": 10 * at + 10, **LINES[mark]}
        for at, mark in enumerate(windows)
        if mark != " "
    ]
    found = intervals_of("camera", lines, 0.5)
    assert [(each.start_s, each.end_s, each.reason) for each in found] == expected
