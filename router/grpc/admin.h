/* What UploadWeights shares with the admin's other calls. */
#pragma once

#include "router/grpc/call.h"

struct stream_waker admin_waker(struct call *call);

/* As a LoadWeightsResponse. */
grpc_slice admin_pack_result(const struct update_result *result);
