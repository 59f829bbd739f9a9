/* Preloaded where a scheduler signals every process of a job: hides its signals from them.
 *
 * The launcher alone takes the scheduler's signal, and then stops the job in order, so that data
 * loaders and wrappers outlive the checkpoint. A signal from anyone else does what it always did.
 * TRAINLAUNCH_SHIELD is the id of the scheduler's process.
 *
 * A program can tell who has sent a signal only in a handler. So `filter` is the real handler, and
 * what the program asks for is kept in `wanted`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* /proc now says that every process catches SIGTERM and SIGINT. While a program has no handler for
 * one of them, its marker is caught too, which procfs.py reads. An exec resets both alike. */
#define TERM_MARKER 63
#define INT_MARKER 62

typedef int (*sigaction_function)(int, const struct sigaction *, struct sigaction *);
typedef sighandler_t (*signal_function)(int, sighandler_t);

static const int SHIELDED[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGTERM};

static sigaction_function real_sigaction;
static signal_function real_signal, real_sysv_signal;
static struct sigaction wanted[NSIG];
static char is_shielded[NSIG];
static pid_t scheduler;
/* A child of vfork shares this memory, and must leave it alone. */
static pid_t owner;

static void filter(int number, siginfo_t *info, void *context);

static void do_nothing(int number)
{
    (void)number;
}

static void mark(int number, int is_default)
{
    struct sigaction marker = {.sa_handler = is_default ? do_nothing : SIG_DFL};

    if (number == SIGTERM || number == SIGINT)
        real_sigaction(number == SIGTERM ? TERM_MARKER : INT_MARKER, &marker, NULL);
}

static int install(int number, const struct sigaction *action)
{
    struct sigaction filtered = *action;

    /* An ignored signal must really be ignored, or a new program would not inherit that. */
    if (action->sa_handler != SIG_IGN) {
        filtered.sa_sigaction = filter;
        filtered.sa_flags = (action->sa_flags & ~SA_RESETHAND) | SA_SIGINFO;
        if (action->sa_handler == SIG_DFL)
            filtered.sa_flags |= SA_RESTART;
    }
    wanted[number] = *action;
    mark(number, action->sa_handler == SIG_DFL);
    return real_sigaction(number, &filtered, NULL);
}

static void filter(int number, siginfo_t *info, void *context)
{
    struct sigaction action = wanted[number], usual = {.sa_handler = SIG_DFL};

    /* A sender outside the container has the id 0. */
    if (info && info->si_code == SI_USER && (info->si_pid == scheduler || info->si_pid == 0))
        return;
    if (action.sa_handler == SIG_DFL) {
        real_sigaction(number, &usual, NULL);
        kill(getpid(), number);
    } else if (action.sa_handler != SIG_IGN) {
        if (action.sa_flags & SA_RESETHAND)
            install(number, &usual);
        if (action.sa_flags & SA_SIGINFO)
            action.sa_sigaction(number, info, context);
        else
            action.sa_handler(number);
    }
}

static void adopt(void)
{
    owner = getpid();
}

/* `sigaction` calls this too, because another library's constructor may come first. */
__attribute__((constructor)) static void start(void)
{
    const char *given = getenv("TRAINLAUNCH_SHIELD");
    struct sigaction found;

    if (real_sigaction)
        return;
    real_sigaction = (sigaction_function)dlsym(RTLD_NEXT, "sigaction");
    real_signal = (signal_function)dlsym(RTLD_NEXT, "signal");
    real_sysv_signal = (signal_function)dlsym(RTLD_NEXT, "__sysv_signal");
    if (given == NULL)
        return;
    scheduler = atoi(given);
    adopt();
    pthread_atfork(NULL, NULL, adopt);
    for (size_t i = 0; i < sizeof SHIELDED / sizeof *SHIELDED; i++)
        if (real_sigaction(SHIELDED[i], NULL, &found) == 0)
            is_shielded[SHIELDED[i]] = install(SHIELDED[i], &found) == 0;
}

static int concerns_us(int number)
{
    start();
    return number > 0 && number < NSIG && is_shielded[number];
}

int sigaction(int number, const struct sigaction *action, struct sigaction *before)
{
    struct sigaction found;

    if (!concerns_us(number))
        return real_sigaction(number, action, before);
    if (real_sigaction(number, NULL, &found) != 0)
        return -1;
    if (found.sa_sigaction == filter)
        found = wanted[number];
    if (action) {
        int is_plain = getpid() != owner || action->sa_sigaction == filter;

        if ((is_plain ? real_sigaction(number, action, NULL) : install(number, action)) != 0)
            return -1;
    }
    if (before)
        *before = found;
    return 0;
}

/* The C library's own `signal` would go past our `sigaction`. */
static sighandler_t set_handler(int number, sighandler_t handler, int flags)
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags}, before;

    return sigaction(number, &action, &before) == 0 ? before.sa_handler : SIG_ERR;
}

sighandler_t signal(int number, sighandler_t handler)
{
    if (!concerns_us(number))
        return real_signal(number, handler);
    return set_handler(number, handler, SA_RESTART);
}

/* What `signal` means in a program that was compiled as strict ISO C. */
sighandler_t __sysv_signal(int number, sighandler_t handler)
{
    if (!concerns_us(number))
        return real_sysv_signal(number, handler);
    return set_handler(number, handler, SA_RESETHAND | SA_NODEFER);
}
