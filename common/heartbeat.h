/* A rank's heartbeat: a file in the link folder with the time until which the rank counts as alive. The rank
 * keeps moving that time on, and the router and the supervisor read it. They share a host, and so the
 * monotonic clock, but need not see each other's processes. */
#pragma once

#include <stdint.h>

#include "common/error.h"

enum { HEARTBEAT_MILLISECONDS = 250 }; /* How often it is written, and how often it is worth reading. */

/* Makes the file if need be. */
bool heartbeat_begin(const char *link_dir, uint32_t rank, double until_seconds, struct error *err);

/* Does nothing while the file is missing. The supervisor makes it again. */
void heartbeat_extend(const char *link_dir, uint32_t rank, double until_seconds);
bool heartbeat_exists(const char *link_dir, uint32_t rank);

/* False if the rank has yet to have one. */
bool heartbeat_has_stopped(const char *link_dir, uint32_t rank);

/* Tells the ranks of a group to end. They could not be told over a connection that has hung. */
void heartbeat_dismiss(const char *link_dir, uint64_t group);
bool heartbeat_is_dismissed(const char *link_dir, uint64_t group);
