/* `lockstep`: finds the subcommand, parses its flags, and turns its result into an exit status. */
#include <signal.h>
#include <unistd.h>

#include "cli/command.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/span.h"
#include "common/version.h"

enum { STATUS_FAILED = 1, STATUS_BAD_INPUT = 2, STATUS_UNAVAILABLE = 3 };

static const struct command *const commands[] = {&serve_command, &generate_command, &chat_command,
                                                 &score_command, &verify_command,   &bench_command,
                                                 &pull_command};

static void print_overview(FILE *out)
{
    fputs("Lockstep serves language models, with logprobs that do not depend on the load.\n\n"
          "Usage: lockstep COMMAND [FLAGS]\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-10s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\nTo begin:\n"
          "  lockstep serve\n"
          "  lockstep generate \"The capital of France is\"     # in another terminal\n\n"
          "`lockstep COMMAND --help` gives flags and examples, and `lockstep --version` the version.\n",
          out);
}

static void print_help(const struct command *command)
{
    printf("Usage: lockstep %s [FLAGS]%s%s\n\n%s\n\nFlags:\n", command->name, command->operands ? " " : "",
           command->operands ? command->operands : "", command->details);
    flags_print_help(command->flags(command->audience), stdout);
    printf("\nExamples:\n%s", command->examples);
}

static const struct command *find_command(const char *name, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(commands[i]->name, name) == 0) return commands[i];
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strncmp(commands[i]->name, name, 3) != 0) continue;
        error_set(err, ERROR_INVALID, "%s: no such command; did you mean `%s`?", name, commands[i]->name);
        return NULL;
    }
    error_set(err, ERROR_INVALID, "%s: no such command; `lockstep --help` lists them", name);
    return NULL;
}

static bool check_operands(const struct command *command, const struct flag_texts *operands,
                           struct error *err)
{
    if (operands->count <= command->most_operands) return true;
    return error_set(err, ERROR_INVALID, "%s: unexpected argument; %ssee `lockstep %s --help`",
                     operands->items[command->most_operands],
                     command->most_operands ? "put text with spaces in quotes, or " : "", command->name);
}

static bool run_command(const struct command *command, int argc, char **argv, struct error *err)
{
    void *options = memory_allocate(1, command->options_bytes);
    struct invocation invocation = {.options = options, .table = command->flags(command->audience)};
    bool ok = flags_parse(invocation.table, argc, argv, options, &invocation.parsed, err);
    if (ok && invocation.parsed.help)
        print_help(command);
    else
        ok =
            ok && check_operands(command, &invocation.parsed.operands, err) && command->run(&invocation, err);
    free(options);
    return ok;
}

static bool dispatch(int argc, char **argv, struct error *err)
{
    const struct span first = span_of(argv[1]);
    const bool help = span_is(first, "help") || span_is(first, "--help") || span_is(first, "-h");
    if (span_is(first, "--version")) {
        printf("lockstep %s\n", lockstep_version());
        return true;
    }
    if (help && argc == 2) {
        print_overview(stdout);
        return true;
    }
    const struct command *command = find_command(argv[help ? 2 : 1], err);
    if (!command) return false;
    if (!help) return run_command(command, argc - 1, argv + 1, err);
    print_help(command);
    return true;
}

static bool flush_output(struct error *err)
{
    if (fflush(stdout) == 0 && !ferror(stdout)) return true;
    return error_set(err, ERROR_INTERNAL, "standard output: could not write all of the result");
}

static void end_by_signal(int number)
{
    _exit(128 + number);
}

/* The kernel drops the signals that a container's first process does not handle, so nothing would stop a
 * download there. */
static void heed_signals_as_first_process(void)
{
    if (getpid() != 1) return;
    signal(SIGINT, end_by_signal);
    signal(SIGTERM, end_by_signal);
}

int main(int argc, char **argv)
{
    heed_signals_as_first_process();
    if (argc < 2) {
        print_overview(stderr);
        return STATUS_BAD_INPUT;
    }
    struct error err = {0};
    if (dispatch(argc, argv, &err) && flush_output(&err)) return EXIT_SUCCESS;
    fflush(stdout);
    log_error("%s", err.message);
    if (err.kind == ERROR_INVALID) return STATUS_BAD_INPUT;
    return err.kind == ERROR_UNAVAILABLE || err.kind == ERROR_EXHAUSTED ? STATUS_UNAVAILABLE : STATUS_FAILED;
}
