import pytest
from hypothesis import HealthCheck, settings

from workers import Workers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def workers():
    pool = Workers()
    yield pool
    pool.stop()
