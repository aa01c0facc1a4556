/* Brings the experts that a pass's rows picked into their report rows. No kernel writes those: the picks
 * come to the host with the reports, and only in a step that asks for some. */
#pragma once

#include "worker/model/decoder.h"

struct routed;

/* The decoder's device owns the result, and keeps any failure. */
struct routed *routed_create(const struct decoder *decoder);

/* Asks for the picks of a row of the next pass, at this word of the reports. Rows come in order. */
void routed_add(struct routed *routed, uint32_t row, uint32_t report_word);

/* Leaves nothing asked for. */
void routed_forget(struct routed *routed);

/* Call it after the pass, and before waiting for the device. */
void routed_download(const struct routed *routed);

/* Call it after that wait. It leaves nothing asked for. */
void routed_write(struct routed *routed, uint32_t *reports);
