/* The CUDA driver calls of the shim's GPU probe, on two devices of which the second has a context.
 * $GPU says what that one does. It aborts on a call that would harm a job. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_READY = 600, CAPTURE_IMPLICIT = 906, RELAXED = 2 };
static __thread int capture_mode;

static int is(const char *state) { return !strcmp(getenv("GPU"), state); }
static void use_stream(void) { assert(capture_mode == RELAXED && !is("captured")); }

int cuThreadExchangeStreamCaptureMode(int *mode) { return capture_mode = *mode, 0; }
int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = device, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return assert(device == 1), 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuStreamIsCapturing(void *stream, int *status) { return is("captured") ? CAPTURE_IMPLICIT : 0; }
int cuEventDestroy_v2(void *event) { return 0; }
int cuEventRecord(void *event, void *stream) { return use_stream(), 0; }
int cuEventQuery(void *event) { return use_stream(), is("stuck") ? NOT_READY : 0; }

int cuStreamQuery(void *stream) {
  static int calls;
  use_stream();
  if (is("queue is full")) pause();
  return is("idle") || (is("host holds a lock") && calls++) ? 0 : NOT_READY;
}

int cuEventCreate(void **event, int flags) {
  if (is("host holds a lock") || is("stuck in a copy")) pause();
  return 0;
}
