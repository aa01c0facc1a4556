/* Tells a data set from prose, so that neither its braces nor its commas get a perplexity. */
#pragma once

#include "common/error.h"
#include "common/span.h"

/* Whether a file with this name and content is meant as JSON Lines, or is other JSON, which records_parse
 * refuses by name. */
bool format_is_json(const char *path, struct span content);

/* Refuses a file that is a table, such as CSV. */
bool format_check_not_table(const char *path, struct span content, struct error *err);

/* These two serve the reader of records too. */
struct span skip_spaces(struct span text);
struct span first_line(struct span text);
