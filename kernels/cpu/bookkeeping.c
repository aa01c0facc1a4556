#include "kernels/cpu/bookkeeping.h"

#include <string.h>

static uint32_t accept_span(const struct accept_args *args, const struct draft_span *span)
{
    uint32_t *next_tokens =
        args->tables.tokens + (size_t)span->slot * args->tables.token_stride + span->position + 1;
    for (uint32_t row = 0;; row++) {
        const struct report_row *report =
            (const void *)(args->reports + span->report_first + (size_t)row * span->row_words);
        if (row < span->drafted && report->valid && report->token == next_tokens[row]) continue;
        next_tokens[row] = report->token;
        return row;
    }
}

void cpu_accept(struct backend *backend, const struct accept_args *args)
{
    (void)backend;
    for (uint32_t i = 0; i < args->span_count; i++)
        if (args->spans[i].slot != SLOT_NONE) args->accepted[i] = accept_span(args, &args->spans[i]);
}

void cpu_update(struct backend *backend, const struct update_args *args)
{
    (void)backend;
    for (uint32_t i = 0; i < args->count; i++)
        if (args->updates[i].index != UINT32_MAX)
            args->words[args->updates[i].index] = args->updates[i].value;
}

void cpu_copy(struct backend *backend, const struct copy_args *copies, uint32_t count)
{
    (void)backend;
    for (const struct copy_args *args = copies; args < copies + count; args++)
        for (uint32_t row = 0; row < args->rows; row++)
            memcpy((char *)args->to + row * args->to_stride_bytes,
                   (const char *)args->from + row * args->from_stride_bytes, args->row_bytes);
}

static size_t item_at(const uint32_t *index, uint32_t i)
{
    return index ? index[i] : i;
}

static void move_rows(const struct move_args *args)
{
    for (uint32_t i = 0; i < args->count; i++) {
        const size_t to = item_at(args->to_index, i), from = item_at(args->from_index, i);
        if (to == UINT32_MAX || from == UINT32_MAX) continue;
        memmove(args->to + to * args->to_stride, args->from + from * args->from_stride,
                args->width * sizeof(float));
    }
}

static void move_columns_of_row(const struct move_args *args, size_t row)
{
    for (uint32_t i = 0; i < args->count; i++) {
        const size_t to = item_at(args->to_index, i), from = item_at(args->from_index, i);
        if (to == UINT32_MAX || from == UINT32_MAX) continue;
        args->to[row * args->to_stride + to] = args->from[row * args->from_stride + from];
    }
}

void cpu_move(struct backend *backend, const struct move_args *args)
{
    (void)backend;
    if (!args->columns) {
        move_rows(args);
        return;
    }
    for (uint32_t row = 0; row < args->width; row++) move_columns_of_row(args, row);
}
