/* A worker whose rank 0 also logs its drafter's logits, which no reply shows. It cannot record CUDA graphs.
 *
 *   guess POSITION EARLIER_GUESSES LOGIT...    for each guess
 *   start                                      whenever position 0 of a sequence is run */
#include <stdio.h>
#include <stdlib.h>

#include "common/check.h"
#include "common/memory.h"
#include "worker/link.h"

static const struct backend_ops *real_ops;
static uint32_t earlier_guesses[MAX_SLOTS]; /* In this step. */

/* The caller frees the copy. */
static void *fetch(struct backend *backend, const void *memory, size_t count, size_t element_bytes)
{
    struct error err;
    void *copy = memory_allocate(count, element_bytes);
    real_ops->download(backend, copy, memory, count * element_bytes);
    CHECK(real_ops->finish(backend, &err));
    return copy;
}

static void log_guess(const struct sample_row *row, const float *logits, uint32_t vocabulary)
{
    struct buffer line = {0};
    buffer_printf(&line, "guess %u %u", row->position, earlier_guesses[row->slot]);
    for (uint32_t id = 0; id < vocabulary; id++) buffer_printf(&line, " %.9g", (double)logits[id]);
    fprintf(stderr, "%s\n", line.data);
    buffer_free(&line);
}

static void spy_on_sample(struct backend *backend, const struct sample_args *args)
{
    struct sample_row *rows = fetch(backend, args->rows, args->row_count, sizeof *rows);
    float *logits = fetch(backend, args->logits, args->row_count, args->logits_stride * sizeof *logits);
    for (size_t i = 0; i < args->row_count; i++) {
        const struct sample_row *row = &rows[i];
        const bool guesses = row->task == SAMPLE_GUESS;
        if (guesses) log_guess(row, logits + i * args->logits_stride, args->vocabulary);
        earlier_guesses[row->slot] = guesses ? earlier_guesses[row->slot] + 1 : 0;
    }
    free(rows);
    free(logits);
    real_ops->sample(backend, args);
}

static void spy_on_embed(struct backend *backend, const struct embed_args *args)
{
    struct batch_row *rows = fetch(backend, args->batch.rows, args->batch.row_count, sizeof *rows);
    for (uint32_t i = 0; i < args->batch.row_count; i++)
        if (rows[i].position == 0) fputs("start\n", stderr);
    free(rows);
    real_ops->embed(backend, args);
}

static void spy_on(struct device *device)
{
    static struct backend_ops ops;
    real_ops = device->ops;
    ops = *real_ops;
    ops.sample = spy_on_sample;
    ops.embed = spy_on_embed;
    device->ops = &ops;
}

/* The linker's --wrap gives main's call to the second of these. */
__typeof__(link_serve) real_link_serve __asm__("__real_link_serve"), spying_link_serve
    __asm__("__wrap_link_serve");

bool spying_link_serve(struct link *link, struct worker *worker, struct error *err)
{
    if (worker->settings->rank == 0) spy_on(worker->device);
    return real_link_serve(link, worker, err);
}
