"""The two tiers of tests: the quick one is the default, and `--full` runs everything."""

import pytest
from hypothesis import HealthCheck, settings

# A profile's `max_examples` is the percentage of each test's examples that it runs.
PERCENT = {"quick": 20, "full": 100}


def examples(count, quick=None, **options):
    """Hypothesis settings for `count` examples in the full tier, and a fifth in the quick one.

    A test with slow examples may ask for a smaller number there.
    """
    share = max(count * settings().max_examples // 100, 1)
    return settings(max_examples=share if share == count else quick or share, **options)


def full(*values, **options):
    """A case of `parametrize` that only the full tier runs."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run all tests with all examples")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    tier = "full" if config.getoption("full") else "quick"
    settings.register_profile(
        tier,
        max_examples=PERCENT[tier],
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile(tier)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("full")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("full")]
