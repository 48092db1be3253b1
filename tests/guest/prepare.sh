#!/bin/sh
# Runs in a chroot of the guest's disk. Does what an administrator would after installing Debian's
# packages, and leaves their units as they are.
set -eu
[ -d /opt/pbsreset/tests/guest ] && [ ! -e /proc/self ] || { echo "not in the chroot" >&2; exit 1; }

echo guest >/etc/hostname
printf '127.0.0.1 localhost\n10.0.2.15 guest\n' >/etc/hosts
: >/etc/resolv.conf
printf '[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24\n' >/etc/systemd/network/eth0.network
# Each part of the run starts the units that it needs.
systemctl --quiet --root=/ enable systemd-networkd 2>/dev/null
rm /etc/systemd/system/multi-user.target.wants/condor.service \
    /etc/systemd/system/multi-user.target.wants/mariadb.service \
    /etc/systemd/system/multi-user.target.wants/slurm*.service \
    /etc/systemd/system/timers.target.wants/*

useradd --create-home alice
useradd --create-home bob
echo 'alice ALL=(root) NOPASSWD: ALL' >/etc/sudoers.d/alice
# Compile the checkout and load pytest's rewritten tests now, which emulation would take long over.
chmod -R a+rX /opt/pbsreset
python3 -m venv --system-site-packages --without-pip /opt/venv
# The dependencies are Debian's, whose sh is a patch release older than we ask for.
/opt/venv/bin/python -m pip install -q --no-deps --no-index --no-build-isolation -e /opt/pbsreset
/opt/venv/bin/python -m compileall -q /opt/pbsreset
(cd /opt/pbsreset && /opt/venv/bin/python -m pytest -p no:cacheprovider --collect-only \
    tests/contract tests/faults tests/schedulers >/tmp/collected) || { cat /tmp/collected; exit 1; }

install -d -o slurm /var/lib/slurm/slurmctld
cat >/etc/slurm/slurm.conf <<END
ClusterName=lab
SlurmctldHost=guest
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/cgroup
AccountingStorageType=accounting_storage/slurmdbd
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MailProg=/bin/true
NodeName=guest CPUs=120
PartitionName=debug Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v2 >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurmdbd.conf <<END
DbdHost=localhost
SlurmUser=slurm
LogFile=/var/log/slurm/slurmdbd.log
PidFile=/run/slurmdbd/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageUser=slurm
END
chown slurm /etc/slurm/slurmdbd.conf
chmod 600 /etc/slurm/slurmdbd.conf
# A slurmdbd that has to create the database itself fails its first query with this MariaDB.
cat >/etc/mysql/slurm.sql <<END
CREATE DATABASE IF NOT EXISTS slurm_acct_db;
CREATE USER IF NOT EXISTS slurm@localhost IDENTIFIED VIA unix_socket;
GRANT ALL ON slurm_acct_db.* TO slurm@localhost;
END
printf '[mysqld]\ninit_file = /etc/mysql/slurm.sql\n' >/etc/mysql/conf.d/slurm.cnf

cat >/etc/condor/config.d/50-guest.config <<'END'
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = $(FULL_HOSTNAME)
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = condor@* root@*
ALLOW_NEGOTIATOR = condor@* root@*
ALLOW_ADMINISTRATOR = condor@* root@*
NUM_CPUS = 110
MEMORY = 1000000
# The tests and their jobs share a folder in /tmp.
MOUNT_UNDER_SCRATCH =
MAIL = /bin/true
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 5
END
