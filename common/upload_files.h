/* The files of uploaded weights, which the router writes and the workers read. The folder has the model's
 * configuration too. */
#pragma once

/* The tensors that were sent. */
#define UPLOAD_TENSORS_FILE "lockstep-upload.safetensors"

/* Only a partial upload has these two. The first is a link to the folder of the whole model underneath. The
 * second has what is left of the partial uploads since that was loaded, oldest first. */
#define UPLOAD_BASE_LINK "lockstep-base"
#define UPLOAD_EARLIER_FILE "lockstep-earlier.safetensors"
