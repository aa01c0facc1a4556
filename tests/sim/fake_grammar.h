/* Small automata that stand in for compiled grammars, so that a client can work out every mask by itself. The
 * linker puts their matcher in the real one's place, and it stops the test if its contract is broken. */
#pragma once

#include "router/request/request.h"

/* Every mask of the first takes about 50 ms of work, and now and then one of the second takes more. */
enum { SLOW_GRAMMAR = 4, UNEVEN_GRAMMAR, FAILING_GRAMMAR, FAKE_GRAMMARS };

/* A state at which an output has left its grammar, or has ended. Outputs start in state 0. */
#define STATE_OUTSIDE UINT32_MAX

struct grammar *fake_grammar(uint32_t number);

/* A bit for each id that may follow. None if the matcher fails there, as only FAILING_GRAMMAR's does. */
uint32_t fake_grammar_mask(const struct grammar *grammar, uint32_t state);

uint32_t fake_grammar_next(const struct grammar *grammar, uint32_t state, uint32_t id);

/* How many ids all matchers have been offered so far. */
uint64_t fake_grammar_offers(void);
