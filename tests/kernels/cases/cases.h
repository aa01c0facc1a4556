#pragma once

#include "tests/kernels/trial.h"

extern const struct kernel_case transfer_cases[], embed_cases[], norm_cases[], matmul_cases[],
    pointwise_cases[], route_cases[], grouped_matmul_cases[], quantized_cases[], combine_cases[],
    lora_cases[], attention_cases[], recurrent_cases[], sample_cases[], accept_cases[];
