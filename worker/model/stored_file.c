#include "worker/model/stored_file.h"

#include <errno.h>
#include <unistd.h>

bool stored_file_read(int descriptor, uint64_t offset_bytes, size_t bytes, void *to, struct error *err)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = pread(descriptor, (char *)to + done, bytes - done, (off_t)(offset_bytes + done));
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0)
            return error_set(err, ERROR_INVALID, "%s", got ? strerror(errno) : "truncated while it was read");
        done += (size_t)got;
    }
    return true;
}
