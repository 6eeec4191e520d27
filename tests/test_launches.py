"""The planners and launchers, with a stand-in for the driver."""

import json

from launch_cases import CASES, RECORDED, record, summary
from stand_in import StandIn


def test_launches_are_those_recorded(monkeypatch):
    """After a change that is meant to alter them, run tests/launch_cases.py and read the file's diff."""
    stand_in = StandIn()
    stand_in.install(monkeypatch)
    assert {case: summary(record(case, stand_in)) for case in CASES} == json.loads(RECORDED.read_text())
