#include "cli/serve/child.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/memory.h"
#include "common/span.h"

static char *program_path(enum settings_audience audience, struct error *err)
{
    char self[PATH_MAX] = ""; /* Not by realpath, which fails once an upgrade has replaced the file. */
    if (readlink("/proc/self/exe", self, sizeof self - 1) <= 0) {
        error_set(err, ERROR_INTERNAL, "/proc/self/exe: %s", strerror(errno));
        return NULL;
    }
    *strrchr(self, '/') = '\0';
    char *path = string_format("%s/lockstep-%s", self, audience == FOR_ROUTER ? "router" : "worker");
    if (access(path, X_OK) == 0) return path;
    error_set(err, ERROR_NOT_FOUND, "%s: %s; it belongs in the same folder as lockstep", path,
              strerror(errno));
    free(path);
    return NULL;
}

static void spell_flags(enum settings_audience audience, const struct settings *settings, char **arguments)
{
    const struct flag_table table = settings_flags(audience);
    for (size_t i = 0; i < table.count; i++) {
        const struct flag *flag = &table.rows[i];
        char *argument;
        for (uint32_t n = 0; flag_is_for(flag, audience) && (argument = flag_spell(flag, settings, n)); n++)
            *arguments++ = argument;
    }
}

__attribute__((noreturn)) static void become(char **arguments, pid_t parent, int output)
{
    /* If the parent died before the request took effect, no signal will come. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(EXIT_FAILURE);
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN); /* Outside the terminal's foreground group, a log line could stop it. */
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(output, STDOUT_FILENO);
    execv(arguments[0], arguments);
    perror(arguments[0]);
    _exit(EXIT_FAILURE);
}

pid_t child_start(enum settings_audience audience, const struct settings *settings, int output,
                  struct error *err)
{
    /* Only --lora-modules is repeated. */
    char *arguments[1 + FLAGS_MAX_ROWS + FLAG_MAX_TEXTS + 1] = {program_path(audience, err)};
    if (!arguments[0]) return 0;
    spell_flags(audience, settings, arguments + 1);
    const pid_t parent = getpid(), child = fork();
    if (child == 0) become(arguments, parent, output);
    if (child < 0) error_set(err, ERROR_INTERNAL, "%s: cannot start: %s", arguments[0], strerror(errno));
    for (char **argument = arguments; *argument; argument++) free(*argument);
    return child < 0 ? 0 : child;
}

char *child_describe_end(int status)
{
    if (WIFEXITED(status)) return string_format("exited with status %d", WEXITSTATUS(status));
    return string_format("was killed by signal %d (%s)", WTERMSIG(status), strsignal(WTERMSIG(status)));
}
