/* The inference service's responses. Each lives in `arena`, and borrows from its arguments. */
#pragma once

#include "router/request/chunk.h"
#include "router/request/validate.h"

/* A GenerateResponse or a ScoreResponse. `fingerprint` is NULL for all but a stream's first. */
const ProtobufCMessage *chunk_response(const struct served_model *model, const struct request *request,
                                       const struct chunk *chunk, const char *fingerprint,
                                       struct arena *arena);

const ProtobufCMessage *tokenize_response(const struct served_model *model, const struct tokenized *prompt,
                                          bool pieces, struct arena *arena);

/* NULL if `name` picks nothing. */
const ProtobufCMessage *model_response(const struct served_model *model, struct span name,
                                       struct arena *arena, struct error *err);
