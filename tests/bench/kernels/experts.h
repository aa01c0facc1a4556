/* The feed-forward blocks of a model of granite-3.1-1b-a400m's shape, on made-up numbers. */
#pragma once

#include "tests/bench/kernels/workload.h"

enum expert_stage { STAGE_ROUTE, STAGE_GATE_UP, STAGE_DOWN, STAGE_COMBINE, EXPERT_STAGES };

struct experts_workload;

struct experts_measurement {
    struct measurement all; /* Its bytes are those of the routers, and of the experts that were picked. */
    double stage_seconds[EXPERT_STAGES];
};

struct experts_workload *experts_create(struct backend *backend, enum number_type type,
                                        enum matrix_format format);
void experts_destroy(struct experts_workload *workload);

struct experts_measurement experts_run(struct experts_workload *workload, uint32_t rows);
