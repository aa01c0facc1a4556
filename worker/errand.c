#include "worker/errand.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "common/check.h"

static void *run(void *context)
{
    struct errand *errand = context;
    struct error err;
    if (!errand->work(errand->context, &err)) errand->failure = err;
    eventfd_write(errand->ended_bell, 1);
    return NULL;
}

void errand_start(struct errand *errand, bool (*work)(void *context, struct error *), void *context)
{
    *errand = (struct errand){.ended_bell = eventfd(0, EFD_CLOEXEC), .work = work, .context = context};
    CHECK(errand->ended_bell >= 0 && pthread_create(&errand->thread, NULL, run, errand) == 0);
}

void errand_abandon(struct errand *errand)
{
    errand->abandoned = true;
}

bool errand_goes_on(const struct errand *errand, struct error *err)
{
    return !errand->abandoned || error_set(err, ERROR_UNAVAILABLE, "the reading was abandoned");
}

bool errand_finish(struct errand *errand, struct error *err)
{
    if (!errand->joined) pthread_join(errand->thread, NULL);
    errand->joined = true;
    if (errand->failure.kind != ERROR_NONE) *err = errand->failure;
    return errand->failure.kind == ERROR_NONE;
}

void errand_close(struct errand *errand)
{
    errand_abandon(errand);
    errand_finish(errand, &(struct error){0});
    close(errand->ended_bell);
}
