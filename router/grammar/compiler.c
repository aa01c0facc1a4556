#include "router/grammar/compiler.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/memory.h"
#include "router/grammar/waiting.h"
#include "router/request/task_pool.h"

struct child {
    pid_t pid; /* 0 if none runs. */
    int socket;
    bool is_taken;
};

/* One attempt at a grammar. */
struct job {
    struct span format;
    double deadline;
    struct buffer *packed;
    struct child *child;
    bool lost_child;
    int exit_status; /* Of a lost child; -1 if a signal ended it. */
    pthread_cond_t has_child;
    struct rotation_entry place;
};

/* Slow grammars have children of their own, so that none holds up a quick one for longer than its quick try.
 */
struct team {
    struct child children[COMPILERS_OF_A_KIND];
    struct rotation waiting;
    bool is_slow;
};

struct compilers {
    const struct span *pieces;
    uint32_t piece_count;
    pthread_mutex_t mutex;
    struct team quick, slow;
};

/* ---- One child */

static bool transfer(struct job *job, char *data, size_t size, bool sends, struct error *err)
{
    const int socket = job->child->socket;
    while (size > 0) {
        const ssize_t count = sends ? send(socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : recv(socket, data, size, MSG_DONTWAIT);
        if (count > 0) {
            data += count;
            size -= (size_t)count;
        } else if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
            poll(&(struct pollfd){.fd = socket, .events = sends ? POLLOUT : POLLIN}, 1, WAKE_MILLISECONDS);
            if (!may_wait_on(job->deadline, err)) return false;
        } else {
            job->lost_child = true;
            return error_set(err, ERROR_UNAVAILABLE, "the process that compiled the grammar was lost");
        }
    }
    return true;
}

static bool send_message(struct job *job, struct span message, struct error *err)
{
    uint64_t size = message.size;
    return transfer(job, (char *)&size, sizeof size, true, err) &&
           transfer(job, (char *)message.data, size, true, err);
}

static bool receive_message(struct job *job, struct buffer *message, struct error *err)
{
    uint64_t size;
    buffer_truncate(message, 0);
    return transfer(job, (char *)&size, sizeof size, false, err) &&
           transfer(job, buffer_extend(message, size), size, false, err);
}

static bool send_vocabulary(const struct compilers *compilers, struct job *job, struct error *err)
{
    struct buffer sizes = {0}, bytes = {0};
    for (uint32_t id = 0; id < compilers->piece_count; id++) {
        buffer_append(&sizes, (struct span){(const char *)&compilers->pieces[id].size, sizeof(size_t)});
        buffer_append(&bytes, compilers->pieces[id]);
    }
    const bool ok =
        send_message(job, buffer_span(&sizes), err) && send_message(job, buffer_span(&bytes), err);
    buffer_free(&sizes);
    buffer_free(&bytes);
    return ok;
}

/* /proc/self/exe is this very build even after an upgrade has replaced its file. Returns an errno. */
static int spawn(struct child *child, bool is_slow)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) return errno;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    char *arguments[] = {program_invocation_name, is_slow ? SLOW_COMPILER_ARGUMENT : COMPILER_ARGUMENT, NULL};
    pid_t pid;
    const int failure = posix_spawn(&pid, "/proc/self/exe", &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    if (failure) {
        close(sockets[0]);
    } else {
        child->pid = pid;
        child->socket = sockets[0];
    }
    return failure;
}

/* Returns its exit status, or -1 if it had not exited. */
static int stop_child(struct child *child)
{
    if (child->pid == 0) return -1;
    int status = SIGKILL;
    kill(child->pid, SIGKILL);
    while (waitpid(child->pid, &status, 0) < 0 && errno == EINTR) continue;
    close(child->socket);
    child->pid = 0;
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static bool ensure_running(const struct compilers *compilers, struct job *job, bool is_slow,
                           struct error *err)
{
    struct child *child = job->child;
    /* An idle child sends nothing, so this is one that has been killed since. */
    if (child->pid && poll(&(struct pollfd){.fd = child->socket, .events = POLLIN}, 1, 0) > 0)
        stop_child(child);
    if (child->pid) return true;
    const int failure = spawn(child, is_slow);
    if (failure)
        return error_set(err, ERROR_UNAVAILABLE, "cannot start a process to compile the grammar: %s",
                         strerror(failure));
    return send_vocabulary(compilers, job, err);
}

/* ---- Sharing the children, with callers in turn */

static bool take_child(struct compilers *compilers, struct team *team, struct job *job, struct error *err)
{
    pthread_mutex_lock(&compilers->mutex);
    for (int i = 0; i < COMPILERS_OF_A_KIND && !job->child; i++)
        if (!team->children[i].is_taken) job->child = &team->children[i];
    if (job->child) {
        job->child->is_taken = true;
    } else {
        pthread_cond_init(&job->has_child, NULL);
        job->place.owner = job;
        rotation_push(&team->waiting, &job->place, task_pool_running_caller()->id);
        while (!job->child && wait_a_moment(&job->has_child, &compilers->mutex, job->deadline, err)) continue;
        if (!job->child) rotation_remove(&team->waiting, &job->place);
        pthread_cond_destroy(&job->has_child);
    }
    pthread_mutex_unlock(&compilers->mutex);
    return job->child != NULL;
}

static void pass_on_child(struct compilers *compilers, struct team *team, struct child *child)
{
    pthread_mutex_lock(&compilers->mutex);
    struct job *next = rotation_pop(&team->waiting);
    child->is_taken = next != NULL;
    if (next) {
        next->child = child;
        pthread_cond_signal(&next->has_child);
    }
    pthread_mutex_unlock(&compilers->mutex);
}

static bool attempt(struct compilers *compilers, struct team *team, struct job *job, struct error *err)
{
    job->child = NULL;
    job->lost_child = false;
    if (!take_child(compilers, team, job, err)) return false;
    struct buffer verdict = {0};
    const bool answered = ensure_running(compilers, job, team->is_slow, err) &&
                          send_message(job, job->format, err) && receive_message(job, &verdict, err) &&
                          receive_message(job, job->packed, err);
    const bool ok = answered && job->packed->size > 0;
    if (answered && !ok) memcpy(err, verdict.data, sizeof *err);
    buffer_free(&verdict);
    /* Slow grammars are too rare to keep a process for. */
    if (!answered || team->is_slow) job->exit_status = stop_child(job->child);
    pass_on_child(compilers, team, job->child);
    return ok;
}

static bool explain_exit(int status, struct error *err)
{
    if (status == COMPILER_OUT_OF_TIME)
        error_set(err, ERROR_INVALID, "the grammar takes over %d seconds to compile",
                  MAX_COMPILE_CPU_SECONDS);
    if (status == COMPILER_OUT_OF_MEMORY)
        error_set(err, ERROR_INVALID, "the grammar takes over %d MiB of memory to compile", MAX_COMPILE_MIB);
    if (status == COMPILER_OUT_OF_STACK)
        error_set(err, ERROR_INVALID, "the grammar is nested too deeply to compile in %d MiB of stack",
                  MAX_COMPILE_STACK_MIB);
    return false;
}

bool compilers_compile(struct compilers *compilers, struct span format, double deadline,
                       struct buffer *packed, struct error *err)
{
    struct job job = {.format = format, .deadline = deadline, .packed = packed};
    if (attempt(compilers, &compilers->quick, &job, err)) return true;
    const bool is_slow = job.lost_child && job.exit_status == COMPILER_OUT_OF_TIME;
    if (is_slow && attempt(compilers, &compilers->slow, &job, err)) return true;
    return job.lost_child && explain_exit(job.exit_status, err);
}

struct compilers *compilers_create(const struct span *pieces, uint32_t count)
{
    struct compilers *compilers = NEW(struct compilers);
    compilers->pieces = pieces;
    compilers->piece_count = count;
    pthread_mutex_init(&compilers->mutex, NULL);
    rotation_init(&compilers->quick.waiting);
    rotation_init(&compilers->slow.waiting);
    compilers->slow.is_slow = true;
    return compilers;
}

void compilers_destroy(struct compilers *compilers)
{
    if (!compilers) return;
    for (int i = 0; i < COMPILERS_OF_A_KIND; i++) stop_child(&compilers->quick.children[i]);
    pthread_mutex_destroy(&compilers->mutex);
    free(compilers);
}
