import pytest


@pytest.fixture
def flower_process(monkeypatch, tmp_path):
    """What Flower sets up in a ServerApp's process."""
    from flwr.supercore.task_identity import TaskIdentity

    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
