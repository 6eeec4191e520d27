import pytest
import torch


@pytest.fixture(autouse=True)
def compiled_at_start(monkeypatch):
    """The kernels that a plug-in asks for. None is compiled for that, as a test needs only a few."""
    programs = set()
    monkeypatch.setattr("fa3.integrations._servers.kernels.compile_missing", programs.update)
    return programs


@pytest.fixture
def stand_in(stand_in, monkeypatch):
    monkeypatch.setattr("fa3.integrations._servers.kernels.runs_kernels", lambda _: True)
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    return stand_in


@pytest.fixture(autouse=True)
def inference_mode():
    """As both servers run their models."""
    with torch.inference_mode():
        yield
