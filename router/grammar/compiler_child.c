/* The program in its role as a compiler of grammars. */
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/grammar/bounds.h"
#include "router/grammar/compiler.h"
#include "router/grammar/grammar.h"

enum { TICKS_PER_SECOND = 20, SLOW_NICENESS = 10, SIGNAL_STACK_BYTES = 256 << 10 };

static bool can_be_compiler;
static pid_t parent;
static volatile sig_atomic_t ticks_left;

/* The kernel's own notice of a parent's death would come as soon as the thread that started this ended. */
static void on_tick(int number)
{
    (void)number;
    if (--ticks_left <= 0 || getppid() != parent) _exit(COMPILER_OUT_OF_TIME);
}

static void on_fault(int number)
{
    (void)number;
    _exit(COMPILER_OUT_OF_STACK);
}

/* That is how common/memory.h, and C++ outside the shim's handlers, answer a failed allocation. */
static void on_abort(int number)
{
    (void)number;
    _exit(COMPILER_OUT_OF_MEMORY);
}

static void handle(int number, void (*handler)(int))
{
    const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK | SA_RESTART};
    CHECK(sigaction(number, &action, NULL) == 0);
}

/* 0 stops the count. */
static void allow_cpu_seconds(int seconds)
{
    const struct timeval tick = {.tv_usec = seconds ? 1000000 / TICKS_PER_SECOND : 0};
    if (seconds) ticks_left = seconds * TICKS_PER_SECOND;
    CHECK(setitimer(ITIMER_PROF, &(struct itimerval){tick, tick}, NULL) == 0);
}

static void set_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    CHECK(setrlimit(resource, &limit) == 0);
}

/* On top of what is mapped already, which under a sanitizer is terabytes. */
static void limit_memory(void)
{
    char pages[32] = "";
    const int file = open("/proc/self/statm", O_RDONLY);
    CHECK(file >= 0 && read(file, pages, sizeof pages - 1) > 0);
    close(file);
    set_limit(RLIMIT_AS, strtoull(pages, NULL, 10) * (rlim_t)getpagesize() + ((rlim_t)MAX_COMPILE_MIB << 20));
}

/* If the machine runs out of memory, this process is the one to lose. */
static void volunteer_for_oom_killer(void)
{
    const int file = open("/proc/self/oom_score_adj", O_WRONLY);
    if (file < 0) return;
    dprintf(file, "1000");
    close(file);
}

static void confine(bool is_slow)
{
    static char signal_stack[SIGNAL_STACK_BYTES];
    CHECK(sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL) == 0);
    parent = getppid();
    handle(SIGPROF, on_tick);
    handle(SIGSEGV, on_fault);
    handle(SIGABRT, on_abort);
    set_limit(RLIMIT_CORE, 0);
    set_limit(RLIMIT_STACK, (rlim_t)MAX_COMPILE_STACK_MIB << 20);
    limit_memory();
    volunteer_for_oom_killer();
    if (is_slow) setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + SLOW_NICENESS);
}

static void transfer(char *data, size_t size, bool sends)
{
    while (size > 0) {
        const ssize_t count = sends ? write(STDIN_FILENO, data, size) : read(STDIN_FILENO, data, size);
        if (count <= 0) _exit(0); /* The parent has gone, or has no more use for this process. */
        data += count;
        size -= (size_t)count;
    }
}

static struct buffer receive_message(void)
{
    uint64_t size;
    struct buffer message = {0};
    transfer((char *)&size, sizeof size, false);
    transfer(buffer_extend(&message, size), size, false);
    return message;
}

static void send_message(void *data, uint64_t size)
{
    transfer((char *)&size, sizeof size, true);
    transfer(data, size, true);
}

static struct shim_vocabulary *receive_vocabulary(void)
{
    struct buffer sizes = receive_message(), bytes = receive_message();
    const uint32_t count = (uint32_t)(sizes.size / sizeof(size_t));
    struct span *pieces = NEW_ARRAY(struct span, count);
    for (size_t id = 0, offset = 0; id < count; offset += pieces[id++].size) {
        pieces[id].data = bytes.data + offset;
        memcpy(&pieces[id].size, sizes.data + id * sizeof(size_t), sizeof(size_t));
    }
    struct shim_vocabulary *vocabulary = shim_vocabulary_create(pieces, count);
    free(pieces);
    buffer_free(&sizes);
    buffer_free(&bytes);
    return vocabulary;
}

static void compile_next(const struct shim_vocabulary *vocabulary, int cpu_seconds)
{
    struct buffer format = receive_message(), packed = {0};
    struct error err = {0};
    allow_cpu_seconds(cpu_seconds);
    const bool ok =
        shim_compile(vocabulary, buffer_span(&format), (size_t)MAX_GRAMMAR_MIB << 20, &packed, &err);
    allow_cpu_seconds(0);
    if (err.kind == ERROR_UNAVAILABLE) _exit(COMPILER_OUT_OF_MEMORY);
    send_message(&err, sizeof err);
    send_message(packed.data, ok ? packed.size : 0);
    buffer_free(&format);
    buffer_free(&packed);
    malloc_trim(0);
}

void grammars_serve_if_compiler(int argc, char **argv)
{
    can_be_compiler = true;
    const bool is_slow = argc == 2 && strcmp(argv[1], SLOW_COMPILER_ARGUMENT) == 0;
    if (!is_slow && (argc != 2 || strcmp(argv[1], COMPILER_ARGUMENT) != 0)) return;
    prctl(PR_SET_NAME, "lockstep-syntax");
    const struct shim_vocabulary *vocabulary = receive_vocabulary();
    confine(is_slow);
    for (;;) compile_next(vocabulary, is_slow ? MAX_COMPILE_CPU_SECONDS : QUICK_COMPILE_CPU_SECONDS);
}

bool program_can_be_compiler(void)
{
    return can_be_compiler;
}
