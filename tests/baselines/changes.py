"""Random changes of the kinds that tests make. PBS may refuse one, which then changes nothing."""

import shutil

from pbsreset.testing.contract.lab import wait_until

AWKWARD = ["'a, b \"c\"'", '"it\'s, so"', "007", "'delete queue workq'"]
QUEUES, RESOURCES, HOOKS = ["workq", "qa", "qb"], ["ra", "rb"], ["ha", "hb"]
_LIMITS = ["[u:alice=2]", "[u:PBS_GENERIC=3]", "[o:PBS_ALL=40]", "[g:users=5]"]
_SERVER = {
    "comment": AWKWARD,
    "flatuid": ["True"],
    "log_events": ["2047", "4095"],
    "managers": ["alice@*", "root@*", "bob@*"],
    "operators": ["alice@*", "bob@*"],
    "acl_users": ["alice", "-alice", "+bob", "bob@*"],
    "acl_hosts": ["a.example", "*.example", "-a.example"],
    "default_queue": QUEUES,
    "max_run": [f"'{limit}'" for limit in _LIMITS],
    "max_run_res.ncpus": [f"'{limit}'" for limit in _LIMITS],
    "max_user_run": ["4"],
    "scheduler_iteration": ["7", "90"],
    "scheduling": ["False"],
    "job_history_enable": ["True"],
    "job_sort_formula": ["ncpus", "'2*ncpus'"],
    "node_group_key": RESOURCES,
    "restrict_res_to_release_on_suspend": ["ncpus", *RESOURCES],
    "default_chunk.ncpus": ["2"],
    "resources_default.walltime": ["01:00:00"],
    "resources_available.ra": ["007", "3"],
    "resources_max.rb": ["5"],
}
_SCHEDULER = {
    "log_events": ["2047"],
    "job_run_wait": ["none", "execjob_hook"],
    "preempt_order": ["R", "'SC 50 R'"],
    "sched_cycle_length": ["100"],
    "scheduler_iteration": ["11"],
    "job_sort_formula": ["ncpus", "walltime"],
    "do_not_span_psets": ["True"],
}
_QUEUE = {
    "Priority": ["150", "-3"],
    "queue_type": ["execution", "route"],
    "route_destinations": QUEUES,
    "enabled": ["True"],
    "started": ["True"],
    "partition": ["pa", "pb"],
    "acl_users": ["alice", "bob"],
    "max_queued": [f"'{limit}'" for limit in _LIMITS],
    "max_running": ["9"],
    "resources_max.ra": ["8"],
    "default_chunk.rb": ["1"],
}
_NODE = {
    "comment": AWKWARD,
    "queue": QUEUES,
    "partition": ["pa", "pb"],
    "Priority": ["5"],
    "resources_available.ncpus": ["1", "8"],
    "resources_available.ra": ["4", "5"],
    "resources_available.rb": ["6"],
}
_HOOK = {
    "event": ["queuejob", "'queuejob,modifyjob'", "periodic"],
    "alarm": ["7", "8"],
    "order": ["2", "3"],
    "debug": ["true"],
    "enabled": ["true", "false"],
    "freq": ["3000"],
}


def _edit(site, random, target, attributes):
    for key in random.sample(sorted(attributes), 3):
        value, choice = random.choice(attributes[key]), random.random()
        is_list = key.startswith(("acl_", "max_run", "max_q", "manag", "opera", "route_d"))
        if choice < 0.2 and key != "scheduler_iteration":
            site.qmgr(f"unset {target} {key}", check=False)
        else:
            operator = "+=" if is_list and choice < 0.7 and key != "max_running" else "="
            site.qmgr(f"set {target} {key} {operator} {value}", check=False)


def server(site, random):
    _edit(site, random, "server", _SERVER)


def scheduler(site, random):
    _edit(site, random, "sched default", _SCHEDULER)


def queue(site, random):
    name = random.choice(QUEUES)
    if random.random() < 0.3:
        site.qmgr(f"delete queue {name}", check=False)
    if random.random() < 0.8:
        kind = random.choice(["execution", "execution", "route"])
        site.qmgr(f"create queue {name} queue_type={kind}", check=False)
        _edit(site, random, f"queue {name}", _QUEUE)


def resource(site, random):
    name = random.choice(RESOURCES)
    kind = random.choice(["long,flag=nh", "long", "string,flag=h", "string_array", "float,flag=q"])
    verb = random.choice(["create", "create", "set"])
    if random.random() < 0.3:
        site.qmgr(f"delete resource {name}", check=False)
    site.qmgr(f"{verb} resource {name} type={kind}", check=False)
    site.qmgr(f"set server resources_available.{name}=3", check=False)


def node(site, random):
    _edit(site, random, f"node {site.lab.node}", _NODE)


def offline(site, random):
    """Not pbsnodes, which would also mark the vnode made by hand: see Limits in the manual."""
    site.qmgr(f"set node {site.lab.node} state{random.choice('+-')}=offline", check=False)


def hook(site, random, events=()):
    name = random.choice(HOOKS)
    if random.random() < 0.3:
        site.qmgr(f"delete hook {name}", check=False)
        wait_until(lambda: not list(site.home.glob(f"*_priv/hooks/{name}.*")), "the hook to go")
        return
    site.qmgr(f"create hook {name}", check=False)
    site.hook_text(name, "python", f"import pbs  # é {random.random()}\r\n")
    if random.random() < 0.4:
        site.hook_text(name, "config", f"\udcff {random.random()}")
    _edit(site, random, f"hook {name}", _HOOK)
    for event in events:
        site.qmgr(f"set hook {name} event={event}")


def pbshook(site, random):
    site.qmgr(f"set pbshook PBS_power freq={random.randint(301, 999)}")


def scheduler_file(site, random):
    name, line = random.choice(
        [
            ("sched_config", "strict_ordering: True ALL\n"),
            ("sched_config", "# \udcfe é\r\n"),
            ("holidays", "* a comment\n"),
            ("dedicated_time", "01/01/2037 10:00 01/01/2037 11:00\n"),
        ]
    )
    site.append(f"sched_priv/{name}", line)
    site.hang_up("pbs_sched")


def mom_config(site, random):
    site.append("mom_priv/config", random.choice(["$logevent 0xffff\n", "$cputmult 2\n", "x 1\n"]))


def prologue(site, random):
    name = random.choice(["mom_priv/prologue", "mom_priv/epilogue"])
    if random.random() < 0.3:
        (site.home / name).unlink(missing_ok=True)
    else:
        site.append(name, "#!/bin/sh\n", random.choice([0o700, 0o755]))


def mom_hook(site, random):
    events = ["execjob_begin", "exechost_periodic", "exechost_startup"]
    hook(site, random, [random.choice(events)])


def pbshook_configuration(site, random):
    site.hook_text("PBS_power", "config", f'{{"n": {random.random()}}}', kind="pbshook")


def usage(site, random):
    user = random.choice(["alice", "bob"])
    if user not in (site.home / "sched_priv/resource_group").read_text():
        site.append("sched_priv/resource_group", f"{user} {ord(user[0])} root 10\n")
    site.lab.pbs("../sbin/pbsfs", "-s", user, str(random.randint(2, 9999)))
    site.hang_up("pbs_sched")


def memory(site, random):
    site.qmgr(f"set node {site.lab.node} resources_available.mem={random.randint(1, 9)}gb")


def defined_vnodes(site, random):
    name, here = random.choice(["va", "vb"]), site.lab.node
    site.define_vnodes(
        f"{name}{random.randint(0, 99999)}",
        f"{here}: resources_available.ncpus = {random.randint(1, 3)}",
        f"{name}[0]: resources_available.ncpus = {random.randint(1, 3)}",
        f"{name}[0]: sharing = {random.choice(['default_excl', 'default_shared'])}",
        f"{name}[1]: resources_available.mem = {random.randint(1, 3)}gb",
    )


def vnode_attributes(site, random):
    name = random.choice(["va[0]", "va[1]", "vb[0]", "by-hand"])
    pointer = {"resources_available.ra": [f"@{site.lab.node}", "9"]}
    _edit(site, random, f"node {name}", _NODE | pointer)


def vnode_by_hand(site, random):
    """No MoM defines it, so only while it is offline is the installation healthy."""
    site.qmgr(f"create node by-hand Mom={site.lab.node},state=offline", check=False)
    site.await_node()


def no_vnodes(site, random):
    """As PTL does before it defines its own."""
    shutil.rmtree(site.home / "mom_priv/config.d", ignore_errors=True)
    site.restart_mom()
    for _ in range(2):
        site.qmgr("delete node @default", check=False)
    site.qmgr(f"create node {site.lab.node}", check=False)
    site.await_node()


def further_scheduler(site, random):
    name = random.choice(["sa", "sb"])
    if name not in site.lab.qmgr("print sched").split():
        site.add_scheduler(name, f"p{name[1]}")
    elif random.random() < 0.5:
        site.append(f"sched_priv_{name}/sched_config", "strict_ordering: True ALL\n")
    else:
        if process := site.further_schedulers().get(name):
            process.kill()
        wait_until(lambda: name not in site.further_schedulers(), "the scheduler to end")
        site.qmgr(random.choice([f"delete sched {name}", f"set sched {name} log_events=1"]))


def environment(site, random):
    name, line = random.choice(
        [("pbs_environment", "ADDED=1\n"), (site.lab.conf, "PBS_LOG_HIGHRES_TIMESTAMP=1\n")]
    )
    site.append(name, line)


def mom_option_that_sticks(site, random):
    site.append("mom_priv/config", "$usecp *:/nowhere /nowhere\n")


_ANYWHERE = [server, server, scheduler, queue, queue, resource, node, offline, hook, pbshook]
_ANYWHERE += [scheduler_file, mom_config, prologue]
_REAL = [mom_hook, pbshook_configuration, usage, memory, vnode_attributes, further_scheduler]
_SLOW = [defined_vnodes, vnode_by_hand, no_vnodes, environment, mom_option_that_sticks]


def make(site, random, count):
    choices = _ANYWHERE + _REAL if site.lab.real else _ANYWHERE
    chosen = random.choices(choices, k=count)
    if site.lab.real:
        chosen.insert(random.randrange(count), random.choice(_SLOW))
    for change in chosen:
        print(change.__name__)
        change(site, random)
    if site.lab.real:
        site.await_hook_copies()
