"""A query that the server rejects is an error, and never an empty list."""

import pytest

from pbsreset.core.installation import opened
from pbsreset.core.options import request_for
from pbsreset.errors import SchedulerError


@pytest.mark.openpbs
def test_a_rejected_listing_is_not_taken_for_an_empty_one(lab):
    with opened(request_for({"scheduler": "openpbs"})) as installation:
        server = installation.scheduler.cluster.server
        with pytest.raises(SchedulerError, match="error 15018"):
            server.status("queue", "nosuch")
