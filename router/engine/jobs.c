#include "common/clock.h"
#include "router/engine/state.h"

static void finish_with(struct engine *engine, struct job *job)
{
    struct stream *stream = job->owner;
    /* A call or an adapter's place may have waited for it, and the engine must not sleep on that. */
    if ((job->adapter && job->adapter->state == ADAPTER_RETIRING) || engine->model->weights_may_change)
        mailbox_ring(engine->mailbox);
    gate_remove_job(engine->gate, job);
    job_destroy(job);
    stream_close(stream);
}

/* Call it before the job's chunks are delivered: a client that has its reply then finds it counted. */
static void report_progress(struct engine *engine, struct job *job, bool cancelled)
{
    struct progress *progress = stream_progress(job->owner);
    const double now_seconds = clock_seconds();
    const uint32_t new_tokens = progress_update(progress, *reply_usage(job->reply), now_seconds);
    rates_charge_tokens(engine->rates, &job->request->origin.caller, new_tokens, now_seconds);
    if (cancelled || job_ended(job))
        progress_end(progress, cancelled ? OUTCOME_CANCELLED : outcome_of_error(&job->error), now_seconds);
}

static void deliver(struct engine *engine, struct job *job)
{
    report_progress(engine, job, false);
    stream_set_fingerprint(job->owner, job->fingerprint);
    const bool full = stream_deliver(job->owner, reply_take(job->reply), &job->error);
    if (job_ended(job))
        finish_with(engine, job);
    else
        scheduler_pause(job, full, clock_seconds());
}

void deliver_chunks(struct engine *engine)
{
    for (struct job *job; (job = scheduler_next_changed(engine->scheduler));) deliver(engine, job);
}

static void welcome(struct engine *engine, struct job *job)
{
    const char *name = job->request->model_name.data;
    *stream_progress(job->owner) =
        progress_begin(engine->metrics, engine->usage, job->request,
                       strcmp(name, engine->model->name) != 0 ? name : "", *reply_usage(job->reply));
    read_updates(engine);
    gate_add_job(engine->gate, job);
}

void read_mail(struct engine *engine)
{
    for (struct mail mail; mailbox_next(engine->mailbox, &mail);) {
        struct job *job = mail.job;
        job->owner = mail.stream;
        if (mail.is_new) welcome(engine, job);
        if (mail.released) {
            report_progress(engine, job, true);
            finish_with(engine, job);
        } else if (!mail.is_new) {
            scheduler_pause(job, mail.full, clock_seconds());
        }
    }
    read_updates(engine);
}
