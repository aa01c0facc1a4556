/* Text that may grow to hundreds of megabytes. It lies in blocks, so that growing it, joining it to another
 * and sending it copy nothing large, and it is freed as it is sent. A zeroed one is empty. One thread at a
 * time. */
#pragma once

#include <event2/buffer.h>

#include "common/buffer.h"

struct rope {
    struct evbuffer *blocks; /* NULL until there is one. */
    struct buffer tail;
};

size_t rope_size(const struct rope *rope);

/* Where to append something short. */
struct buffer *rope_tail(struct rope *rope);

/* The same for the items of a JSON list: it puts a comma after any that are there. */
struct buffer *rope_next_item(struct rope *list);

void rope_append(struct rope *rope, struct span bytes);
void rope_copy(struct rope *to, const struct rope *from);

/* These three leave the source empty and ready for use. */
void rope_move(struct rope *to, struct rope *from);
void rope_hand_over(struct evbuffer *to, struct rope *from);
void rope_free(struct rope *rope);
