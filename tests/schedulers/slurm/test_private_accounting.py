"""When a private Slurm has accounting, and what `sacct` says to install if it has none."""

from pathlib import Path

import pytest

from pbsreset.plugin import PrivatePlace
from pbsreset.schedulers.slurm.private import accounting

PLACE = PrivatePlace(Path("unused"), (), 1, Path("unused"))


def install(prefix, *names):
    for name in names:
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).touch()


@pytest.mark.parametrize("plugins", ["lib/slurm", "lib64/slurm", "lib/x86_64-linux-gnu/slurm-wlm"])
def test_it_is_on_where_all_is_installed(tmp_path, plugins):
    install(tmp_path, "sbin/slurmdbd", "sbin/mariadbd", f"{plugins}/accounting_storage_mysql.so")

    assert accounting.obstacle(PLACE, tmp_path) is None


@pytest.mark.parametrize("there", ["sbin/slurmdbd", "lib/slurm/accounting_storage_mysql.so"])
def test_another_installations_slurmdbd_or_one_without_the_plugin_does_not_count(tmp_path, there):
    install(tmp_path, "sbin/mariadbd", there)

    assert accounting.obstacle(PLACE, tmp_path).endswith("apt-get install slurmdbd")
