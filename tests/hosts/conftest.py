"""Run as root on the server's host: PBSRESET_TEST_HOSTS=b,c pytest --real openpbs tests/hosts"""

import os
import subprocess

import pytest

from tests.hosts.cluster import Cluster


@pytest.fixture(scope="package")
def other_hosts(request):
    hosts = os.environ.get("PBSRESET_TEST_HOSTS", "").replace(",", " ").split()
    if len(hosts) < 2 or request.config.getoption("--real") != "openpbs":
        pytest.skip("needs --real openpbs, and two other execution hosts in PBSRESET_TEST_HOSTS")
    return hosts


@pytest.fixture(scope="package")
def nodes_to_delete():
    """The other suites expect a single host."""
    commands = set()
    yield commands
    for command in commands:
        subprocess.run(command, check=True, timeout=60)


@pytest.fixture
def cluster(other_hosts, nodes_to_delete, lab):
    cluster = Cluster(lab, other_hosts)
    cluster.open()
    nodes_to_delete.update((lab.bin / "qmgr", "-c", f"delete node {h}") for h in cluster.created)
    return cluster
