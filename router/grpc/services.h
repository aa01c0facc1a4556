/* The services that the server offers. */
#pragma once

#include "router/grpc/call.h"

extern const struct method_list inference_methods, admin_methods, upload_methods, health_methods,
    reflection_methods;

/* Wakes the health watches whose answer has changed. */
void health_update_watches(struct call_context *context);

/* An index of the schemas that were compiled in. */
struct reflection *reflection_create(void);
void reflection_destroy(struct reflection *reflection);
