import pytest


@pytest.fixture
def hub(zoo, monkeypatch):
    """The zoo's own cache of the model hub, and nothing else."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(zoo / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return zoo / "hub"
