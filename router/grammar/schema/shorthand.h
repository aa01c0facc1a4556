/* The characters that \d, \w, \s and the dot stand for. */
#pragma once

#include "router/grammar/schema/pattern.h"

/* `letter` is one of "dwsDWS.". */
struct pattern shorthand_set(struct terms *terms, char letter);

struct pattern other_characters(struct terms *terms, struct pattern set);
