import pytest

from tests.faults.scene import Scene


@pytest.fixture
def scene(lab, monkeypatch):
    if lab.scheduler != "openpbs":
        pytest.skip("is about OpenPBS")
    scene = Scene(lab)
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(scene.state))
    return scene
