/* Makes a request's chunks from the rows that the workers report: text, endings, totals, best_of and
 * usage. It does no I/O. One thread at a time. */
#pragma once

#include "router/request/chunk.h"
#include "router/request/served_model.h"

/* The most that all of a request's tokens and rows can take. */
uint64_t reply_bytes_bound(const struct request *request);

/* The most that a request and its unsent rows can take, since it is paused when its reader stalls. */
size_t reply_memory_bound(const struct request *request);

struct reply;

/* Both arguments must outlive the result, which the caller owns. */
struct reply *reply_create(const struct request *request, const struct served_model *model);
void reply_destroy(struct reply *reply);

/* Only asks for the memory that reply_add_row will read. */
void reply_prefetch(const struct reply *reply, uint32_t number);

/* False if the prompt is all there is to run: no item, max_tokens 0, or a resumed choice that has ended. */
bool reply_needs_output(const struct reply *reply);

/* The next prompt token that needs a row; the prompt's length once none does. */
uint32_t reply_prompt_position(const struct reply *reply);
void reply_add_prompt_row(struct reply *reply, const struct report_row *row);

/* The tokens that branch `number` has so far, those that it resumed after among them. */
uint32_t reply_output_count(const struct reply *reply, uint32_t number);

/* Adds the branch's next token. Returns whether that ends the branch. A row that cannot end it may be left
 * for reply_settle. It must last until then, and the branch's next row must follow it in memory. */
bool reply_add_row(struct reply *reply, uint32_t number, const struct report_row *row);

/* Makes the chunks of all rows that have been added. */
void reply_settle(struct reply *reply);

/* Ends a reply that needs no output, once its prompt has run. */
void reply_end_without_output(struct reply *reply);

bool reply_ended(const struct reply *reply);

/* For the counts that only the scheduler knows. */
struct usage *reply_usage(struct reply *reply);

/* The chunks that are ready, which the caller then owns. It must have been settled. */
struct chunk_queue reply_take(struct reply *reply);
