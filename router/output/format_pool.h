/* Gathers the rules of many grammars, and keeps one of those that are alike.
 *
 * xgrammar works out a mask for each place in each rule. A string in XML has some thirty rules, so a copy for
 * every tool would cost a tenth of a second and a megabyte. */
#pragma once

#include "common/json.h"

/* A zeroed one is empty. */
struct rule_pool {
    struct buffer rules; /* In EBNF. They are named r0, r1 and so on. */
    uint32_t count;
    struct json_object *known; /* By the text of rules that lead to each other, the first one's number. */
};

/* `ebnf` is as schema_format writes it, with one rule a line. Returns the number of its root. */
uint32_t rule_pool_add(struct rule_pool *pool, struct span ebnf);
void rule_pool_free(struct rule_pool *pool);
