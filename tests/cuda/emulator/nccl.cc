/* A stand-in for libnccl.so.2, between processes of one host, through shared memory.
 *
 * It keeps the habits of the real one that a caller must allow for:
 * - A blocking call waits for the other ranks to join, and to connect. A non-blocking one does nothing until
 *   its state is polled, and then takes a thread. NCCL_COMM_BLOCKING overrides the caller's choice.
 * - A collective's size picks its algorithm. Each is connected at its first use, which needs free memory.
 * - A collective waits for a lost rank for ever, and reports nothing. Two ranks cannot share a device.
 *   NCCL_HOSTID tells hosts apart; here it is a number.
 * - ncclCommAbort frees what waits at once, but does not return while a graph holds a collective. It opens a
 *   context on the calling thread's device.
 *
 * It is kinder in one way: an abort also waits for a call that it interrupts. */
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <memory>
#include <nccl.h>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <utility>

#include "common/bounds.h"
#include "common/numbers.h"
#include "tests/cuda/emulator/device.h"
#include "tests/cuda/emulator/memory.h"
#include "tests/cuda/emulator/stream.h"

using namespace emulator;

namespace
{
constexpr size_t LETTER_BYTES = 64 << 10;
constexpr useconds_t POLL_MICROSECONDS = 50;
constexpr size_t CONNECTION_BYTES = 1 << 20;

/* The least part of each algorithm but the first. One has a range that doubling would step over. */
constexpr size_t ALGORITHM_PART_BYTES[] = {20000, 30000, 48000};

std::atomic<unsigned> threads_started;

/* A rank's outgoing bytes. It cannot get two rounds ahead of a reader, so two letters are enough. */
struct mailbox {
    std::atomic<int> device_plus_one; /* 0 until the rank joins. */
    std::atomic<unsigned> algorithms; /* A bit for each that the rank has begun to connect. */
    std::atomic<uint64_t> posted_rounds;
    struct {
        size_t part_bytes;
        char bytes[LETTER_BYTES];
    } letters[2];
};

constexpr size_t GROUP_BYTES = MAX_RANKS * sizeof(mailbox);

struct member {
    mailbox *mailboxes;
    int rank, ranks, device;
    std::atomic<bool> aborted;
};

bool await_round(const member &self, const mailbox &peer, uint64_t round)
{
    while (peer.posted_rounds <= round && !self.aborted) usleep(POLL_MICROSECONDS);
    return !self.aborted;
}

void all_gather(const member &self, const char *own_part, char *parts, size_t part_bytes)
{
    mailbox &own = self.mailboxes[self.rank];
    for (size_t done = 0; done < part_bytes && !self.aborted; done += LETTER_BYTES) {
        const size_t bytes = MIN(LETTER_BYTES, part_bytes - done);
        const uint64_t round = own.posted_rounds;
        own.letters[round % 2].part_bytes = part_bytes;
        memcpy(own.letters[round % 2].bytes, own_part + done, bytes);
        own.posted_rounds++;
        for (int rank = 0; rank < self.ranks && await_round(self, self.mailboxes[rank], round); rank++) {
            const auto &letter = self.mailboxes[rank].letters[round % 2];
            if (letter.part_bytes != part_bytes) fail("ranks disagree on the size of an all-gather");
            memcpy(parts + rank * part_bytes + done, letter.bytes, bytes);
        }
    }
}

ncclResult_t joining_state(const member &self)
{
    for (int rank = 0; rank < self.ranks; rank++) {
        const int device = self.mailboxes[rank].device_plus_one;
        if (device == 0) return ncclInProgress;
        if (rank != self.rank && device == self.mailboxes[self.rank].device_plus_one) return ncclInvalidUsage;
    }
    return ncclSuccess;
}

ncclResult_t connect_algorithm(const member &self, size_t part_bytes)
{
    const auto *first = std::begin(ALGORITHM_PART_BYTES), *last = std::end(ALGORITHM_PART_BYTES);
    const auto algorithm = std::upper_bound(first, last, part_bytes) - first;
    const unsigned bit = 1U << algorithm;
    if (self.mailboxes[self.rank].algorithms & bit) return ncclSuccess;
    size_t free_bytes, total_bytes;
    cudaMemGetInfo(&free_bytes, &total_bytes);
    if (free_bytes < CONNECTION_BYTES) return ncclUnhandledCudaError;

    self.mailboxes[self.rank].algorithms |= bit;
    for (int rank = 0; rank < self.ranks; rank++) {
        while (!(self.mailboxes[rank].algorithms & bit) && !self.aborted) usleep(POLL_MICROSECONDS);
    }
    if (self.aborted) return ncclInternalError;
    if (getenv("NCCL_DEBUG"))
        fprintf(stderr, "NCCL INFO rank %d connected algorithm %td\n", self.rank, algorithm);
    return ncclSuccess;
}

bool is_blocking(const ncclConfig_t &config)
{
    const char *choice = getenv("NCCL_COMM_BLOCKING");
    return choice ? strcmp(choice, "0") != 0 : config.blocking != 0;
}
} // namespace

struct ncclComm {
    std::shared_ptr<member> self; /* Shared with the collectives in streams and graphs. */
    bool blocking;
    std::function<ncclResult_t()> unfinished_call = nullptr;
    ncclResult_t last_result = ncclSuccess;
    std::atomic<bool> calling = false;
};

/* For tests; NCCL has no such function. */
extern "C" unsigned stand_in_threads_started(void)
{
    return threads_started;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

/* The id is a path to a file that lives as long as the process that made it. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    const int file = memfd_create("nccl", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, GROUP_BYTES) != 0) return ncclSystemError;
    *uniqueId = {};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "/proc/%d/fd/%d", getpid(), file);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
    if (config->magic != defaults.magic || config->maxCTAs != defaults.maxCTAs ||
        config->size != offsetof(ncclConfig_t, splitShare))
        fail("the configuration is not laid out as that of NCCL 2.17");
    if (rank < 0 || rank >= nranks || nranks > MAX_RANKS) return ncclInvalidArgument;
    const int file = open(commId.internal, O_RDWR | O_CLOEXEC);
    if (file < 0) return ncclSystemError;
    void *mapping = mmap(nullptr, GROUP_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapping == MAP_FAILED) return ncclSystemError;

    auto *mailboxes = static_cast<mailbox *>(mapping);
    int device;
    cudaGetDevice(&device);
    const char *host = getenv("NCCL_HOSTID");
    if (host) fprintf(stderr, "rank %d has GPU %d of host %s\n", rank, device, host);
    mailboxes[rank].device_plus_one = (host ? atoi(host) * MAX_RANKS : 0) + device + 1;
    const std::shared_ptr<member> self(new member{mailboxes, rank, nranks, device, {false}});
    *comm = new ncclComm{self, is_blocking(*config)};
    if (!(*comm)->blocking) return ncclInProgress;
    while (joining_state(*self) == ncclInProgress) usleep(POLL_MICROSECONDS);
    return joining_state(*self);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    if (comm->calling) fail("two threads use one communicator at once");
    if (comm->unfinished_call) {
        threads_started++;
        std::thread([=] { comm->last_result = std::exchange(comm->unfinished_call, nullptr)(); }).join();
    }
    *asyncError = comm->last_result == ncclSuccess ? joining_state(*comm->self) : comm->last_result;
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream)
{
    if (datatype != ncclUint8) fail("only collectives of bytes are emulated");
    if (comm->unfinished_call || joining_state(*comm->self) != ncclSuccess) return ncclInvalidUsage;
    if (!is_device_memory(sendbuff, sendcount) || !is_device_memory(recvbuff, sendcount * comm->self->ranks))
        return ncclInvalidArgument;
    const auto work = [=, self = comm->self] {
        all_gather(*self, static_cast<const char *>(sendbuff), static_cast<char *>(recvbuff), sendcount);
    };
    const auto call = [=] {
        const ncclResult_t result = connect_algorithm(*comm->self, sendcount);
        if (result == ncclSuccess) enqueue(stream, work);
        return result;
    };
    if (!comm->blocking) {
        comm->unfinished_call = call;
        return ncclInProgress;
    }
    comm->calling = true;
    const ncclResult_t result = call();
    comm->calling = false;
    return result;
}

/* Any thread. */
ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    int device;
    cudaGetDevice(&device);
    if (device != comm->self->device) fail("ncclCommAbort opens a context on another rank's device");
    comm->self->aborted = true;
    comm->unfinished_call = nullptr;
    while (comm->calling || comm->self.use_count() > 1) usleep(POLL_MICROSECONDS);
    munmap(comm->self->mailboxes, GROUP_BYTES);
    delete comm;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    switch (result) {
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    default: return "unknown result code";
    }
}
