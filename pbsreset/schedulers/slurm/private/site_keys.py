"""Every key of slurm.conf in the releases 17.02 to 26.05, and what a small copy does with it.

Only the keys named as kept reach the copy. None of them holds a host's name or a program's path,
so a key of a later release cannot lead outside it either.
"""

from __future__ import annotations


def _keys(text: str) -> dict[str, str]:
    """Each key's usual spelling, by its name in lower case."""
    return {key.lower(): key for key in text.split()}


KEPT = _keys("""
    AccountingStorageEnforce AccountingStorageTRES AccountingStoreFlags AllowSpecResourcesUsage
    BatchStartTimeout CliFilterPlugins CompleteWait DebugFlags DefCPUPerGPU DefMemPerCPU
    DefMemPerGPU DefMemPerNode DependencyParameters DisableRootJobs EioTimeout EnforcePartLimits
    FairShareDampeningFactor GresTypes InactiveLimit JobCompType JobFileAppend JobRequeue
    JobSubmitPlugins KillOnBadExit KillWait LaunchParameters LicenseParameters Licenses
    MaxArraySize MaxBatchRequeue MaxJobCount MaxMemPerCPU MaxMemPerNode MaxStepCount
    MaxTasksPerNode MessageTimeout MinJobAge MpiDefault OverTimeLimit PreemptExemptTime
    PreemptMode PreemptParameters PreemptType PriorityCalcPeriod PriorityDecayHalfLife
    PriorityFavorSmall PriorityFlags PriorityMaxAge PriorityType PriorityUsageResetPeriod
    PriorityWeightAge PriorityWeightAssoc PriorityWeightFairshare PriorityWeightJobSize
    PriorityWeightPartition PriorityWeightQOS PriorityWeightTRES PrivateData PropagatePrioProcess
    PropagateResourceLimits PropagateResourceLimitsExcept ReconfigFlags RequeueExit
    RequeueExitHold ResvOverRun SchedulerParameters SchedulerTimeSlice SchedulerType
    ScronParameters SelectType SelectTypeParameters SlurmctldDebug SlurmdDebug TrackWCKey
    UnkillableStepTimeout VSizeFactor WaitTime
""")
"""What a job or its submitter can notice. `site.py` adapts the values of some."""

PROGRAMS = _keys("""
    Epilog EpilogSlurmctld HealthCheckProgram InteractiveStepOptions JobCompPassScript MailProg
    PowerAction Prolog PrologSlurmctld RebootProgram ResumeFailProgram ResumeProgram ResvEpilog
    ResvProlog SallocDefaultCommand SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg SrunEpilog
    SrunProlog SuspendProgram TaskEpilog TaskProlog UnkillableStepProgram
""")
"""Left out, and always named."""

FACILITIES = _keys("""
    AcctGatherEnergyType AcctGatherFilesystemType AcctGatherInfinibandType
    AcctGatherInterconnectType AcctGatherProfileType BurstBufferType CheckpointType CoreSpecPlugin
    CpuFreqDef ExtSensorsType FederationParameters GpuFreqDef JobContainerType MCSPlugin MpiParams
    NamespaceType NodeFeaturesPlugins PlugStackConfig PowerPlugin PrEpPlugins
    PrioritySiteFactorPlugin ProctrackType PrologFlags SlurmctldParameters SlurmctldPlugstack
    SwitchType TaskPlugin TmpFS TopologyPlugin UsePAM
""")
"""They need the site's hardware, kernel or plugins. Left out, and named if they were in use."""

MACHINE = _keys("""
    AccountingStorageBackupHost AccountingStorageExternalHost AccountingStorageHost
    AccountingStorageLoc AccountingStorageParameters AccountingStoragePass AccountingStoragePort
    AccountingStorageType AccountingStorageUser AccountingStoreJobComment AcctGatherNodeFreq
    AuthAltParameters AuthAltTypes AuthInfo AuthType BackupAddr BackupController BcastExclude
    BcastParameters BurstBufferParameters CacheGroups CertgenParameters CertgenType
    CertmgrParameters CertmgrType ChosLoc CliFilterParameters ClusterName CommunicationParameters
    ControlAddr ControlMachine CpuFreqGovernors CredType CryptoType DataParserParameters
    DefaultStorageHost DefaultStorageLoc DefaultStoragePass DefaultStoragePort DefaultStorageType
    DefaultStorageUser EpilogMsgTime EpilogTimeout ExtSensorsFreq FastSchedule FirstJobId
    GetEnvTimeout GroupUpdateForce GroupUpdateTime HashPlugin HealthCheckInterval
    HealthCheckNodeState HealthCheckTimeout HttpParserType JobAcctGatherFrequency
    JobAcctGatherParams JobAcctGatherType JobCheckpointDir JobCompHost JobCompLoc JobCompParams
    JobCompPass JobCompPort JobCompUser JobCredentialPrivateKey JobCredentialPublicCertificate
    KeepAliveTime LaunchType Layouts LogTimeFormat MailDomain MaxDBDMsgs MaxJobId MaxNodeCount
    MCSParameters MemLimitEnforce MetricsAuthUsers MetricsParameters MetricsType
    MsgAggregationParams PluginDir PowerParameters PrEpParameters PriorityParameters
    PrioritySiteFactorParameters PrologEpilogTimeout PrologTimeout ResumeRate ResumeTimeout
    ReturnToService RoutePlugin SbcastParameters SchedulerAuth SchedulerPort SchedulerRootFilter
    SlurmctldAddr SlurmctldHost SlurmctldHttpAuthParameters SlurmctldLogFile SlurmctldPidFile
    SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdHttpAuthParameters SlurmdLogFile
    SlurmdParameters SlurmdPidFile SlurmdPlugstack SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug
    SlurmdTimeout SlurmdUser SlurmSchedLogFile SlurmSchedLogLevel SlurmUser SrunPortRange
    StateSaveLocation SuspendExcNodes SuspendExcParts SuspendExcStates SuspendRate SuspendTime
    SuspendTimeout SwitchParameters TaskPluginParam TCPTimeout TLSParameters TLSType TopologyParam
    TreeWidth UrlParserType X11Parameters
""")
"""Where and how the site's daemons run, and the tuning of what is left out."""

SETTINGS = KEPT | PROGRAMS | FACILITIES | MACHINE

KEPT_OF_A_NODE = _keys("""
    CPUs Boards Sockets SocketsPerBoard CoresPerSocket ThreadsPerCore RealMemory TmpDisk Features
    Gres Weight State Reason
""")
OF_A_NODE = KEPT_OF_A_NODE | _keys("""
    BcastAddr CoreSpecCount CpuBind CPUSpecList Feature GresConf MemSpecLimit NodeAddr NodeHostname
    Parameters Port Procs RestrictedCoresPerGPU SuspendTime Topology TRESWeights
""")

KEPT_OF_A_PARTITION = _keys("""
    Nodes AllowAccounts AllowGroups AllowQos Alternate DefCPUPerGPU DefMemPerCPU DefMemPerGPU
    DefMemPerNode Default DefaultTime DenyAccounts DenyQos DisableRootJobs Exclusive ExclusiveUser
    GraceTime Hidden LLN MaxCPUsPerNode MaxCPUsPerSocket MaxMemPerCPU MaxMemPerNode MaxNodes
    MaxTime MinNodes OverSubscribe OverTimeLimit PreemptMode Priority PriorityJobFactor
    PriorityTier QOS ReqResv RootOnly SelectTypeParameters Shared State TRESBillingWeights
""")
OF_A_PARTITION = KEPT_OF_A_PARTITION | _keys("""
    AllocNodes CpuBind ExclusiveTopo PowerDownOnIdle ResumeTimeout SuspendTime SuspendTimeout
    Topology
""")

FIRST_RELEASE = {
    "exclusive": "26.05",
    "licenseparameters": "26.05",
    "maxbatchrequeue": "23.02",
    "maxcpuspersocket": "23.02",
    "preemptparameters": "23.02",
}
"""Of the kept keys that 21.08 lacks. An older Slurm would not start with them."""
