"""What an installation has decides what is done to it, and its version string does not."""

import pytest

import pbsreset

pytestmark = [pytest.mark.openpbs, pytest.mark.standin]


@pytest.fixture
def exec_dir(lab, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    return lab.bin.parent


def rename(lab, path, name):
    lab.undo.callback(path.with_name(name).rename, path)
    path.rename(path.with_name(name))


def rewrite(lab, file, old, new):
    lab.undo.callback(file.write_text, file.read_text())
    file.write_text(file.read_text().replace(old, new))


def test_an_old_release_on_suse_with_an_old_postgresql_has_restore(lab, exec_dir):
    rewrite(lab, exec_dir / "libexec/pbs_habitat", "PBS_VERSION=23.06.06", "PBS_VERSION=20.0.0")
    (exec_dir / "lib64").mkdir(exist_ok=True)
    lab.undo.callback((exec_dir / "lib64/libpbs.so.0").rename, exec_dir / "lib/libpbs.so.0")
    (exec_dir / "lib/libpbs.so.0").rename(exec_dir / "lib64/libpbs.so.0")
    rename(lab, exec_dir / "pgsql/pg_resetwal", "pg_resetxlog")
    lab.submit(state="held")
    pbsreset.save_baseline("old", scheduler="openpbs")
    assert pbsreset.status(scheduler="openpbs").version == "20.0.0"
    pbsreset.reset("restore", baseline="old", scheduler="openpbs")
    assert lab.jobs() == []


def test_a_datastore_without_its_settings_file_is_emptied_all_the_same(lab, exec_dir, monkeypatch):
    monkeypatch.setattr("pbsreset.schedulers.openpbs.jobs._UNSYNCED_FROM", 1)
    settings = lab.home / "datastore/postgresql.auto.conf"
    rename(lab, settings, "elsewhere")
    lab.submit(state="held")
    pbsreset.reset("fast-kill", scheduler="openpbs")
    assert lab.jobs() == [] and not settings.exists()


def test_a_datastore_with_an_unknown_table_is_left_to_the_server(lab, exec_dir):
    schema = exec_dir / "libexec/pbs_db_schema.sql"
    rewrite(lab, schema, "pbs.job;", "pbs.job; CREATE TABLE pbs.subjobs;")
    (job,) = lab.submit(state="held")
    pbsreset.save_baseline("new", scheduler="openpbs")
    with pytest.raises(pbsreset.Refused, match="has no cold copy"):
        pbsreset.reset("restore", baseline="new", scheduler="openpbs")
    with pytest.raises(pbsreset.Refused, match="has a table subjobs"):
        pbsreset.reset("purge", scheduler="openpbs")
    assert [one.id for one in lab.jobs()] == [job]
    pbsreset.reset(baseline="new", scheduler="openpbs")
    assert lab.jobs() == []
