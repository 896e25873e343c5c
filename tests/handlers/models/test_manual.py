import pytest

from tests.samples import run_samples, samples


@pytest.mark.exhaustive
def test_the_manuals_samples_run(server, tmp_path):
    run_samples(samples("docs/models.md"), tmp_path, **server.environment)
    assert len(server.requests) == 4 and server.refused == []
