import gc

import pytest


@pytest.fixture(autouse=True)
def _hide_what_earlier_tests_have_left():
    """The audit looks at every model and optimizer of the process."""
    gc.freeze()
    yield
    gc.unfreeze()
