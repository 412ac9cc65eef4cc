import pytest


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _in_float32(monkeypatch):
    """The tolerances here are float32's, also on a machine with a GPU."""
    monkeypatch.setenv("LOWSHOT_PRECISION", "float32")
