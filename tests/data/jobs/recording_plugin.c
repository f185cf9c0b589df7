/* A profiler plugin that writes NCCL's callbacks to rankRANK.events, as replay.py reads them.
 * It writes the steps of network operations only if RECORD_STEPS is set. Events are never freed,
 * as their children can outlive them. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { COLL = 2, P2P = 4, PROXY_OP = 8, PROXY_STEP = 16, KERNEL = 64 };

typedef struct { uint64_t type, comm, seq; int peer, send, step, state; } Event;
/* Versions 6 and 7 only append to version 5. */
typedef struct {
  uint64_t type;
  Event *parent;
  int rank;
  union {
    struct {
      uint64_t seq; const char *function; void *buffers[2]; size_t count; int root;
      const char *datatype; uint8_t channels, warps; const char *algorithm, *protocol;
    } coll;
    struct { const char *function; void *buffer; const char *datatype; size_t count; int peer; uint8_t channels; } p2p;
    struct { int pid; uint8_t channel; int peer, steps, chunk, send; } proxy;
    struct { uint8_t channel; uint64_t time; } kernel;
    int step;
  };
} Descriptor;

static int file;

__attribute__((constructor)) static void open_file(void) {
  char name[64];
  snprintf(name, sizeof name, "rank%s.events", getenv("RANK"));
  file = open(name, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

/* One write for each line, so that threads do not mix them and a kill loses none. */
__attribute__((format(printf, 3, 4))) static void note(const char *name, const Event *event, const char *format, ...) {
  char line[512];
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  int length = sprintf(line, "%ld.%06ld t%d %s comm=%" PRIx64, now.tv_sec, now.tv_nsec / 1000, gettid() - getpid(), name, event->comm);
  va_list fields;
  va_start(fields, format);
  length += vsprintf(line + length, format, fields);
  va_end(fields);
  if (write(file, line, length) != length) abort();
}

static const char *text(const char *it) { return it ? it : "-"; }

static int init(int version, Event **context, uint64_t id, int *mask, int nodes, int size, int rank) {
  *mask = COLL | P2P | PROXY_OP | KERNEL | (getenv("RECORD_STEPS") ? PROXY_STEP : 0);
  *context = malloc(sizeof(Event));
  **context = (Event){.comm = id};
  note("init", *context, " name=- nodes=%d n=%d rank=%d interface=%d\n", nodes, size, rank, version);
  return 0;
}

static int start(Event *context, Event **handle, Descriptor *it) {
  Event *event = *handle = malloc(sizeof(Event));
  int is_child = it->type == PROXY_OP || it->type == PROXY_STEP || it->type == KERNEL;
  *event = *(is_child && it->parent ? it->parent : context);
  event->type = it->type;
  switch (it->type) {
  case COLL:
    event->seq = it->coll.seq;
    note("coll", event, " %s seq=%" PRIu64 " count=%zu %s root=%d nch=%d algo=%s proto=%s\n", text(it->coll.function),
         event->seq, it->coll.count, text(it->coll.datatype), it->coll.root, it->coll.channels,
         text(it->coll.algorithm), text(it->coll.protocol));
    break;
  case P2P:
    note("p2p", event, " %s peer=%d count=%zu nch=%d\n", text(it->p2p.function), it->p2p.peer, it->p2p.count, it->p2p.channels);
    break;
  case PROXY_OP:
    event->peer = it->proxy.peer;
    event->send = it->proxy.send;
    note("proxy+", event, " seq=%" PRIu64 " peer=%d send=%d steps=%d\n", event->seq, event->peer, event->send, it->proxy.steps);
    break;
  case PROXY_STEP:
    event->step = it->step;
    break;
  case KERNEL:
    note("kernel+", event, " seq=%" PRIu64 " ch=%d gpu=%" PRIu64 "\n", event->seq, it->kernel.channel, it->kernel.time);
  }
  return 0;
}

static int stop(Event *it) {
  if (it->type == KERNEL) note("kernel-", it, " seq=%" PRIu64 "\n", it->seq);
  if (it->type == PROXY_OP) note("proxy-", it, " seq=%" PRIu64 " peer=%d send=%d\n", it->seq, it->peer, it->send);
  if (it->type == PROXY_STEP) note("step-", it, " seq=%" PRIu64 " peer=%d send=%d step=%d\n", it->seq, it->peer, it->send, it->step);
  return 0;
}

/* One of the states comes again at every poll. */
static int state(Event *it, int state, void *details) {
  if (it->type != PROXY_STEP || it->state == state) return 0;
  it->state = state;
  note("step", it, " seq=%" PRIu64 " peer=%d send=%d step=%d state=%d\n", it->seq, it->peer, it->send, it->step, state);
  return 0;
}

static int finalize(Event *context) {
  note("finalize", context, "\n");
  return 0;
}

#define EXPORT(version)                                                                                                  \
  static int init_##version(Event **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank) { \
    return init(version, context, id, mask, nodes, size, rank);                                                          \
  }                                                                                                                      \
  void *ncclProfiler_v##version[] = {"recording", init_##version, start, stop, state, finalize};
EXPORT(5)
EXPORT(6)
EXPORT(7)
