#pragma once

#include <check.h>

/* check's own assertions write to a pipe even when they hold, which is too slow for every row. */
#define REQUIRE(condition) ((condition) ? (void)0 : ck_abort_msg("the plan breaks a rule: %s", #condition))
