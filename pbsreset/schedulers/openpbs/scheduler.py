"""Joins up the parts of the OpenPBS plugin."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pbsreset.plugin import (
    Configuration,
    Costs,
    Job,
    JobOutput,
    PrivateSetup,
    Refused,
    ResetFailed,
    SchedulerContext,
    Settings,
    SiteFacts,
)
from pbsreset.schedulers.openpbs import ages, nodes, privacy, restarts
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.inventory import LOG_NOISE, list_jobs, list_outputs
from pbsreset.schedulers.openpbs.jobs import PbsCanary, PbsJobs
from pbsreset.schedulers.openpbs.onhost import conf, habitat
from pbsreset.schedulers.pbs_family.onhost import strays
from pbsreset.schedulers.pbs_family.server import tag_variables
from pbsreset.toolkit.machine import addresses, is_this_host

if TYPE_CHECKING:
    from pbsreset.schedulers.openpbs.configuration.configurator import PbsConfigurator

# From the benchmark's crossover cases: see docs/benchmark.md.
_COSTS = Costs(
    cancel_running=0.01,
    cancel_queued=7e-4,
    force_running=0.003,
    force_queued=5e-4,
    restore=3.7,
    purge=4.0,
)
# A cold route spends no longer than this on telling clients that their jobs have gone.
_RELEASE_SECONDS = 2.0


def _read_site() -> SiteFacts:
    settings = conf.load()
    if not any(Path(settings.library_dir).glob("libpbs.*")):
        raise OSError(f"there is no libpbs in {settings.exec_dir}/lib or lib64; check PBS_EXEC")
    server_is_here = is_this_host(settings.server_host)
    # If PBS_SERVER names this host but connections go to another, report that other host. Otherwise
    # --server with this host's name would allow resetting a remote server.
    is_misnamed = not server_is_here and is_this_host(settings.server)
    return SiteFacts(
        version=conf.version(settings),
        server=settings.server_host if is_misnamed else settings.server,
        home=Path(settings.values["PBS_HOME"]),
        server_is_here=server_is_here,
        privileged=settings.is_owner(),
        job_variable="PBS_JOBID",
        second_home=None if settings.mom_home == settings.home else Path(settings.mom_home),
        failover=bool(settings.values.get("PBS_SECONDARY")),
        fingerprint=f"{zlib.crc32(Path(settings.path).read_bytes()):08x}",
        costs=_COSTS,
    )


class OpenPBS(PbsJobs):
    own_programs = strays.OWN_PROGRAMS
    log_noise = LOG_NOISE

    def __init__(self, context: SchedulerContext) -> None:
        try:
            site = _read_site()
        except OSError as error:
            raise Refused(f"cannot use this PBS installation: {error}") from None
        cluster = PbsCluster(context)
        # Start the worker now, so that it loads while the guards are checked.
        cluster.server.open()
        self._purging = restarts.Purging(cluster, site.server_is_here)
        super().__init__(cluster, site, site.server_is_here and not site.failover)

    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        from pbsreset.schedulers.openpbs.private import PrivateOpenPBS

        return PrivateOpenPBS(context)

    def repair(self) -> Sequence[str]:
        self._purging.finish_if_interrupted()
        done = [*super().repair(), *restarts.create_nodes_again(self.cluster)]
        privacy.adapt_new_server(self.cluster)
        self._purging.start()
        return done

    def resume(self, earlier: Settings) -> None:
        if restarts.PURGE_SECTION in earlier:
            self._purging.put_back(earlier[restarts.PURGE_SECTION])
        super().resume({key: earlier[key] for key in earlier if key != restarts.PURGE_SECTION})

    def configure(self, wanted: Configuration) -> None:
        # Put the nodes back now, or resuming would undo what the baseline is about to set.
        settings = self.context.journal.settings
        nodes.put_back(self.cluster, settings.get(nodes.SECTION, {}))
        settings.pop(nodes.SECTION, None)
        super().configure(wanted)

    def check_purge(self) -> None:
        self._purging.check()

    def stop_for_purge(self) -> None:
        self._delete.close()
        self._purging.stop(self.release_clients)

    def purge(self) -> None:
        self._purging.purge()

    tag_variables = staticmethod(tag_variables)

    def list_jobs(self) -> list[Job]:
        return list_jobs(self.cluster)

    def job_outputs(self) -> list[JobOutput]:
        return list_outputs(self.cluster, self.site.second_home or self.site.home)

    def older_than(self, moment: float) -> Sequence[str]:
        return ages.on_the_server(self.cluster, moment)

    def stored_before(self, moment: float) -> Sequence[str]:
        return ages.in_the_accounting(str(self.site.home), moment)

    def cold_programs(self) -> Sequence[str]:
        return ["cp", "tar"] if self.site.server_is_here else []

    def canary(self) -> PbsCanary:
        return PbsCanary(self.cluster)

    def check_rebuild(self, kept: Sequence[str]) -> None:
        if not conf.load().starts("SERVER"):
            raise Refused("the server would not start again, since PBS_START_SERVER is 0")
        is_wipe = self.context.request.baseline is None
        for name, node in self.cluster.other_nodes.items() if is_wipe else ():
            if not addresses(node["Mom"]):
                raise Refused(
                    f"node {name} could not be created again, since {node['Mom']} has no address; "
                    f"correct /etc/hosts, or run: qmgr -c 'delete node {name}'"
                )
        super().check_rebuild(kept)

    def stop(self) -> None:
        # Go on if the server does not answer: wipe and restore must work without it.
        with suppress(ResetFailed, OSError), self.context.deadline.limited(_RELEASE_SECONDS):
            if not self.cluster.server_problem():
                self.release_clients()
        self.cluster.everywhere(habitat.interrupt, self.context.deadline.remaining())
        super().stop()

    def rebuild(self) -> None:
        restarts.rebuild(self.cluster)
        privacy.adapt_new_home(self.cluster)

    def save_copy(self, file: Path) -> bool:
        return self.site.server_is_here and restarts.save_copy(self.cluster, file)

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        restarts.restore_copy(self.cluster, file)
        self.configurator.write_files(wanted)

    def make_configurator(self) -> "PbsConfigurator":
        from pbsreset.schedulers.openpbs.configuration.configurator import PbsConfigurator

        return PbsConfigurator(self.cluster)
