/* A stand-in for libnccl and libcuda that moves no data. It has every symbol unless -DBARE, claims
 * the version in STAND_IN_VERSION, and prints the calls that tests look for.
 *
 * STAND_IN holds words that say what goes wrong:
 *   no-gpu       the driver has no device        stuck        operations never finish
 *   remote       ... and NCCL reports an error   abort-hangs  ncclCommAbort never returns
 *   query-hangs  cuEventQuery never returns      start-hangs  a communicator is never ready
 *   call-blocks  a collective returns only once the communicator is revoked */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct { int polls_to_go; atomic_int revoked; } Comm;
static atomic_int stuck;

static int told(const char *word) { return strstr(getenv("STAND_IN"), word) != NULL; }
static void hang_if(const char *word) { while (told(word)) pause(); }
static int say(const char *call) { return fprintf(stderr, "stand-in: %s\n", call), 0; }
static int make(Comm **comm) { return *comm = calloc(1, sizeof(Comm)), 0; }

#define NOTHING(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { return *out = (type)(value), 0; }
NOTHING(cuDevicePrimaryCtxRelease_v2) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxSynchronize)
NOTHING(cuStreamDestroy_v2) NOTHING(cuStreamSynchronize) NOTHING(cuStreamWaitEvent)
NOTHING(cuEventRecord) NOTHING(cuEventDestroy_v2) NOTHING(cuThreadExchangeStreamCaptureMode)
NOTHING(cuMemFreeAsync) NOTHING(cuMemsetD8Async)
GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGet, int, 0) GIVES(cuDeviceGetAttribute, int, 1)
GIVES(cuDevicePrimaryCtxRetain, void *, 8) GIVES(cuCtxGetCurrent, void *, 8)
GIVES(cuStreamCreate, void *, 8) GIVES(cuEventCreate, void *, 8)
int cuInit() { return told("no-gpu") ? 100 : 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cuEventQuery() { return hang_if("query-hangs"), stuck ? 600 : 0; }
int cuMemAllocAsync(void **at, size_t bytes) { return *at = malloc(bytes), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes) { return memcpy(to, from, bytes), 0; }

GIVES(ncclGetVersion, int, atoi(getenv("STAND_IN_VERSION")))
NOTHING(ncclGetUniqueId) NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd)
NOTHING(ncclReduce) NOTHING(ncclReduceScatter) NOTHING(ncclAllGather)
const char *ncclGetErrorString() { return "remote process exited"; }
int ncclCommInitRank(Comm **comm) { return hang_if("start-hangs"), make(comm), say("blocking start"); }
int ncclCommDestroy() { return say("destroy"); }
int ncclBroadcast(void *in, void *out, size_t count, int type) {
  return fprintf(stderr, "stand-in: broadcast of %zu of type %d\n", count, type), 0;
}
int ncclAllReduce(void *in, void *out, size_t count, int type, int op, Comm *comm) {
  while (told("call-blocks")) if (usleep(1000), comm->revoked) return say("call returns"), 3;
  return stuck |= told("stuck") && type != 1, 0; /* a barrier works */
}

#ifndef BARE
NOTHING(ncclSend) NOTHING(ncclRecv)
const char *ncclGetLastError() { return "peer closed"; }
int ncclCommAbort() { return say("abort"), hang_if("abort-hangs"), stuck = 0; }
int ncclCommRevoke(Comm *comm) { return say("revoke"), comm->revoked = 1, 0; }
int ncclCommShrink(Comm *parent, int *lost, int count, Comm **comm) { return make(comm), say("shrink"); }
int ncclCommGetAsyncError(Comm *comm, int *result) {
  static atomic_flag said;
  if (!atomic_flag_test_and_set(&said)) say("poll");
  if (comm->polls_to_go > 0) return comm->polls_to_go -= !told("start-hangs"), *result = 7, 0;
  return *result = stuck && told("remote") ? 6 : 0, 0;
}
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, Config *config) {
  if (config->magic != 0xcafebeef) return 4;
  if (config->blocking) return ncclCommInitRank(comm);
  return make(comm), (*comm)->polls_to_go = 3, say("non-blocking start"), 7;
}
#endif
