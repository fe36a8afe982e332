import pytest

import fairray


@pytest.fixture(scope="package")
def run(make_job, tmp_path_factory):
    """A finished run whose image tower was trained too."""
    job = make_job("name=handed over", "train.label_loss=1", "model.train_text=projection")
    return fairray.train(job, tmp_path_factory.mktemp("run"), local=True)
