import pytest

import fairray


@pytest.fixture(scope="package")
def run(make_job, tmp_path_factory):
    """A finished run whose image tower was trained too."""
    job = make_job(
        "name=handed over", "train.label_loss=1", "fairness.score=pair", "model.train_text=projection"
    )
    # As a user would make it; pytest's own folders are private already.
    (folder := tmp_path_factory.mktemp("run")).chmod(0o755)
    return fairray.train(job, folder, local=True)
