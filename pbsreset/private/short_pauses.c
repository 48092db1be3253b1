/* Preloaded into four daemons of a private scheduler, to shorten their pauses as they poll, start
 * and stop. It changes no time-out, no limit and no clock. Each function passes every call on as it
 * is, except the one that its comment describes.
 */
#undef _FORTIFY_SOURCE /* Its headers define read() themselves. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#if !defined(__GLIBC__) || !defined(__LP64__)
#error "only a 64-bit glibc is known to have these functions under these names"
#endif

/* Declares `real`, which is the function that ours stands in front of. */
#define REAL(name) \
    static __typeof__(name) *real; \
    if (!real) real = dlsym(RTLD_NEXT, #name)

#define PRELOAD "LD_PRELOAD="
enum { TICK_MS = 10, SLOW_TICK_MS = 25, DATASTORE_POLL_MS = 5, MOST_DATASTORE_PAUSES = 8 };

static enum { OTHER, SLURMCTLD, SLURMDBD, PBS_SERVER, PBS_MOM } program;
static char *preload_entry; /* LD_PRELOAD=..., as the daemon was started with it. */
static bool is_listening;

/* These are the daemons' own, and so are null in the other daemons. */
extern int batch_sched_delay __attribute__((weak));
extern void (*the_app_net_restore_handler)(void *) __attribute__((weak));

static bool begins_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Take this library out of LD_PRELOAD, so that no job, hook or script inherits it. /proc goes on
 * showing it, and a restart takes the daemon's environment from there. */
static void leave_environment(void)
{
    Dl_info self;
    char *list = getenv("LD_PRELOAD"), *ours, *others;
    if (!list || !dladdr(&program, &self) || !(ours = strstr(list, self.dli_fname)))
        return;
    char *rest = ours + strlen(self.dli_fname);
    if (asprintf(&others, "%.*s%s", (int)(ours - list), list, rest + (*rest == ':')) < 0)
        return;
    preload_entry = strdup(list - strlen(PRELOAD));
    *others ? setenv("LD_PRELOAD", others, 1) : unsetenv("LD_PRELOAD");
    free(others);
}

__attribute__((constructor)) static void begin(void)
{
    const char *name = program_invocation_short_name;
    program = begins_with(name, "slurmctld")        ? SLURMCTLD
              : begins_with(name, "slurmdbd")       ? SLURMDBD
              : begins_with(name, "pbs_server.bin") ? PBS_SERVER
              : begins_with(name, "pbs_mom")        ? PBS_MOM
                                                    : OTHER;
    /* A daemon may be started through a script, which has to hand this library on. */
    if (strcmp(name, "env") && strcmp(name, "sh") && strcmp(name, "bash"))
        leave_environment();
    /* slurmctld reads this setting in its first scheduling cycle, and until then takes it as 3. */
    if (program == SLURMCTLD && &batch_sched_delay)
        batch_sched_delay = 0;
}

/* Slurm */

/* Whether the caller is slurmctld's main loop, which starts batch jobs once a second. It is the
 * first code of the program itself to pause so in the main thread. Later ones count to a time-out.
 */
static bool is_main_loop(void *caller)
{
    static void *loop;
    Dl_info calling, slurmctld;
    if (!loop && syscall(SYS_gettid) == getpid() && dladdr(caller, &calling) &&
        dladdr(&batch_sched_delay, &slurmctld) && calling.dli_fbase == slurmctld.dli_fbase)
        loop = caller;
    return caller == loop;
}

static bool is_slurmctlds_thread(const char *name)
{
    char own[16] = "";
    return program == SLURMCTLD && !prctl(PR_GET_NAME, own) && begins_with(own, name);
}

/* In 22.05 the main loop's second is ten pauses of 100 ms. */
int usleep(useconds_t microseconds)
{
    REAL(usleep);
    static unsigned pauses;
    if (program == SLURMCTLD && microseconds == 100000 && is_main_loop(__builtin_return_address(0)))
        return ++pauses % 10 ? 0 : real(TICK_MS * 1000);
    return real(microseconds);
}

/* These waits end early, as POSIX lets any do. In 24.11 the main loop waits for the next whole
 * second. In 22.05 with accounting, one thread looks every five seconds for new jobs to tell
 * slurmdbd of, and those for federations look every two whether slurmctld is shutting down. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                           const struct timespec *until)
{
    static __typeof__(pthread_cond_timedwait) *real;
    /* Without a version, x86-64 can give an older function that has the same name. */
    if (!real && !(real = dlvsym(RTLD_NEXT, "pthread_cond_timedwait", "GLIBC_2.3.2")))
        real = dlsym(RTLD_NEXT, "pthread_cond_timedwait");
    if (program != SLURMCTLD)
        return real(condition, mutex, until);

    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    time_t seconds = until->tv_sec - soon.tv_sec;
    if (seconds <= 1 && until->tv_nsec == 0 && is_main_loop(__builtin_return_address(0)))
        soon.tv_nsec += TICK_MS * 1000000;
    else if ((seconds <= 2 && is_slurmctlds_thread("fed_")) ||
             ((seconds == 4 || seconds == 5) && is_slurmctlds_thread("dbinx")))
        soon.tv_nsec += SLOW_TICK_MS * 1000000;
    else
        return real(condition, mutex, until);
    soon.tv_sec += soon.tv_nsec / 1000000000;
    soon.tv_nsec %= 1000000000;
    int error = real(condition, mutex, &soon);
    return error == ETIMEDOUT ? 0 : error;
}

/* slurmctld waits for the disk after each state file, a dozen times as it stops and starts. That
 * guards only against the machine's crash, which a private scheduler does not outlive. */
int fsync(int file)
{
    REAL(fsync);
    return program == SLURMCTLD ? 0 : real(file);
}

/* In 24.11 slurmctld reconfigures by running itself again, and the new one needs this library. */
int execve(const char *path, char *const arguments[], char *const environment[])
{
    REAL(execve);
    size_t count = 0, kept = 0;
    bool is_reconfiguring = false;
    if (program == SLURMCTLD && preload_entry && environment)
        for (; environment[count]; count++)
            is_reconfiguring |= begins_with(environment[count], "SLURMCTLD_RECONF=");
    if (!is_reconfiguring || strcmp(arguments[0], program_invocation_name))
        return real(path, arguments, environment);

    char *with_library[count + 2];
    for (size_t index = 0; index < count; index++)
        if (!begins_with(environment[index], PRELOAD))
            with_library[kept++] = environment[index];
    with_library[kept++] = preload_entry;
    with_library[kept] = NULL;
    return real(path, arguments, with_library);
}

/* Each message to and from slurmdbd is written in two parts, of which the first is its length.
 * TCP would hold the second part back for 40 ms each way, awaiting a delayed acknowledgement. */
ssize_t read(int file, void *buffer, size_t size)
{
    REAL(read);
    ssize_t received = real(file, buffer, size);
    if (program == SLURMDBD && size == sizeof(uint32_t) && received > 0) {
        int on = 1, earlier = errno;
        setsockopt(file, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        setsockopt(file, IPPROTO_TCP, TCP_QUICKACK, &on, sizeof on);
        errno = earlier;
    }
    return received;
}

/* OpenPBS */

/* PostgreSQL 10 and later say so in the last line of their pid file. */
static bool datastore_is_ready(void)
{
    char text[4096];
    const char *home = getenv("PBSRESET_STARTED_FOR");
    snprintf(text, sizeof text, "%s/datastore/postmaster.pid", home ? home : "");
    FILE *file = fopen(text, "re");
    if (!file)
        return false;
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    return strstr(text, "\nready");
}

/* A starting server sleeps a second after it has started the datastore, and longer after each
 * attempt to connect. These pauses end as soon as the datastore is ready. One of slurmctld's
 * threads for federations also sleeps, where the others wait. */
unsigned sleep(unsigned seconds)
{
    REAL(sleep);
    static unsigned pauses;
    if (seconds == 2 && is_slurmctlds_thread("fed_test_dep")) {
        poll(NULL, 0, SLOW_TICK_MS);
        return 0;
    }
    bool is_for_datastore = program == PBS_SERVER && !is_listening && (pauses || seconds == 1);
    /* If it is ready and yet refuses the server, let the server back off after all. */
    if (!is_for_datastore || ++pauses > MOST_DATASTORE_PAUSES)
        return real(seconds);
    for (unsigned left = seconds * 1000; left && !datastore_is_ready(); left -= DATASTORE_POLL_MS)
        poll(NULL, 0, DATASTORE_POLL_MS);
    return 0;
}

/* The server listens once it has its datastore, and before it runs any hook. */
int listen(int socket, int backlog)
{
    REAL(listen);
    is_listening = true;
    return real(socket, backlog);
}

/* A MoM first tries to greet the server just before it notices that it has reached pbs_comm, and
 * then waits up to two seconds. So wait here for the connection, and tell the MoM of it. Before
 * 23.06 a MoM is linked with its own copy of this function, and never gets here. */
int tpp_init(void *configuration)
{
    REAL(tpp_init);
    struct pollfd news = {.fd = real(configuration), .events = POLLIN};
    if (program == PBS_MOM && news.fd >= 0 && &the_app_net_restore_handler &&
        the_app_net_restore_handler && poll(&news, 1, 1000) > 0)
        the_app_net_restore_handler(NULL);
    return news.fd;
}
