/* The settings of a ...ForSequenceClassification folder, which are the same for every family. */
#pragma once

#include "worker/model/config/family.h"

/* Not if the class is the folder's own code, which may compute anything. */
bool is_classifier(const struct json_object *config);

/* Gives the spec the head that the reader's file describes. `text_config` is the part that describes the
 * family's decoder, which may be all of it. */
void read_classifier(struct config_reader *reader, const struct family *family,
                     const struct json_object *text_config);
