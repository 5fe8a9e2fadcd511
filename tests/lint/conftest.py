import pytest

from tests.lint.helpers import Workspace


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    (tmp_path / ".git").mkdir()  # the search for the project's root stops here
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PURITY_CACHE_DIR", raising=False)
    return Workspace(tmp_path, capsys)
