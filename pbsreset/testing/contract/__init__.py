"""The tests that every scheduler plugin must pass, and the `Lab` through which they drive one."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("awkward", "lab", "two_users", "witness"))
)

from pbsreset.testing.contract.lab import Job, Lab, wait_until  # noqa: E402

__all__ = ["Job", "Lab", "wait_until"]
