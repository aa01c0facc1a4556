/* The real worker, with faults that a test sets off by making files in the folder $FAULTS. The first thread
 * of rank R to pass a point takes a byte off POINT-R.crash and dies, or renames POINT-R.wait to
 * POINT-R.waiting and waits until that has gone. A request with POISON_SEED ends every worker that runs it.
 * The size of the file free-memory, if there is one, is the machine's free memory. $FAULTY_VERSION replaces
 * the version.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "common/version.h"
#include "kernels/cpu/machine.h"
#include "worker/staging.h"

enum { POISON_SEED = 666 };

static uint32_t rank;

static char *fault_path(const char *point, const char *fault)
{
    return string_format("%s/%s-%u.%s", getenv("FAULTS"), point, rank, fault);
}

static void pass(const char *point)
{
    char *crash = fault_path(point, "crash"), *wait = fault_path(point, "wait");
    char *waiting = fault_path(point, "waiting");
    struct stat status;
    if (stat(crash, &status) == 0 && truncate(crash, status.st_size - 1) == 0) raise(SIGKILL);
    if (rename(wait, waiting) == 0)
        while (file_exists(waiting)) nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    free(crash);
    free(wait);
    free(waiting);
}

/* The linker's --wrap gives the worker's calls of NAME to faulty_NAME. */
#define WRAP(name) \
    __typeof__(name) real_##name __asm__("__real_" #name), faulty_##name __asm__("__wrap_" #name)
WRAP(worker_start);
WRAP(checkpoint_hash);
WRAP(model_runner_run);
WRAP(staging_start);
WRAP(staging_apply);
WRAP(machine_free_bytes);
WRAP(peft_open);
WRAP(lockstep_link_version);

const char *faulty_lockstep_link_version(void)
{
    const char *version = getenv("FAULTY_VERSION");
    return version ? version : real_lockstep_link_version();
}

uint64_t faulty_machine_free_bytes(const char *root)
{
    char *path = string_format("%s/free-memory", getenv("FAULTS"));
    struct stat status;
    const bool given = stat(path, &status) == 0;
    free(path);
    return given ? (uint64_t)status.st_size : real_machine_free_bytes(root);
}

bool faulty_worker_start(struct worker *worker, const struct settings *settings,
                         const struct assignment *assignment, void *context, struct error *err)
{
    rank = settings->rank;
    pass("start");
    return real_worker_start(worker, settings, assignment, context, err);
}

/* Near the end of reading a folder, at the start or for new weights. */
bool faulty_checkpoint_hash(struct checkpoint *checkpoint, struct weights_hash *hash, struct error *err)
{
    pass("read");
    return real_checkpoint_hash(checkpoint, hash, err);
}

bool faulty_model_runner_run(struct model_runner *runner, const struct plan *plan, struct step_result *result,
                             struct error *err)
{
    pass("step");
    for (size_t i = 0; i < plan->work_count; i++)
        if (plan->work[i].open && plan->work[i].open->seed == POISON_SEED) raise(SIGKILL);
    for (size_t i = 0; i < plan->work_count; i++) /* The router cannot have sent the masks yet. */
        if (work_sends_draft(&plan->work[i])) pass("draft");
    return real_model_runner_run(runner, plan, result, err);
}

struct staging *faulty_staging_start(struct worker *worker, const char *folder)
{
    pass("stage");
    return real_staging_start(worker, folder);
}

bool faulty_staging_apply(const struct staging *staging, struct error *err)
{
    pass("switch");
    return real_staging_apply(staging, err);
}

struct peft_adapter *faulty_peft_open(const char *folder, const struct peft_model *model, struct error *err)
{
    pass("adapter");
    return real_peft_open(folder, model, err);
}
