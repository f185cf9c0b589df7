/* A user's own profiler plugin, built with -DVERSION=3, 4 or 5. It aborts if it gets a context, a
 * handle, a parent or an event that is not its own, and prints its counts with each `finalize`. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { GROUP = 1, COLL = 2, P2P = 4, PROXY_OP = 8, KERNEL = 64, GROUP_API = 256, COLL_API = 512, P2P_API = 1024 };
enum { CONTEXT = 0x5eed, KERNEL_STOP = 22 };

typedef struct { uint64_t type; } Event;
typedef struct {
#if VERSION < 5
  uint8_t type;
#else
  uint64_t type;
#endif
  Event *parent;
  int rank;
  uint64_t coll[10];
  Event *coll_group;
} Descriptor;

static _Atomic int colls, kernels, kernel_stops, unfinished;
static int wanted;

static int open_comm(Event **context, int *mask, int size, int rank) {
  assert(size > 0 && rank >= 0 && rank < size);
  if (getenv("COUNTING_FAILS")) return 3;
  *mask = wanted = atoi(getenv("COUNTING_MASK"));
  *context = malloc(sizeof(Event));
  (*context)->type = CONTEXT;
  return 0;
}

#if VERSION < 5
static int init(Event **context, int *mask, const char *name, uint64_t id, int nodes, int size, int rank, void *log) {
#else
static int init(Event **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank, void *log) {
#endif
  return open_comm(context, mask, size, rank);
}

static int start(Event *context, Event **handle, Descriptor *event) {
  assert(context->type == CONTEXT);
  if (event->type == PROXY_OP) return 0; /* no handle, so nothing more may come of it */
  if (event->type == COLL) {
    assert(event->parent->type == (VERSION < 5 ? GROUP : COLL_API));
    assert(VERSION < 5 || event->coll_group->type == GROUP);
    colls++;
  } else if (event->type == KERNEL) {
    assert(wanted & KERNEL && event->parent->type & (COLL | P2P));
    kernels++;
  } else {
    assert(event->type & (GROUP | P2P | GROUP_API | COLL_API | P2P_API));
  }
  *handle = malloc(sizeof(Event));
  (*handle)->type = event->type;
  unfinished++;
  return 0;
}

static int stop(Event *handle) {
  assert(handle->type && handle->type <= P2P_API);
  unfinished--;
  return 0;
}

static int state(Event *handle, int state, void *details) {
  kernel_stops += handle->type == KERNEL && state == KERNEL_STOP;
  return 0;
}

static int finalize(Event *context) {
  assert(context->type == CONTEXT);
  context->type = 0;
  printf("counted %d collectives, %d kernels, %d stops, %d unfinished\n", colls, kernels, kernel_stops, unfinished);
  fflush(stdout);
  return 0;
}

#define SYMBOL(version) ncclProfiler_v##version
#define EXPANDED(version) SYMBOL(version)
void *EXPANDED(VERSION)[] = {"counting", init, start, stop, state, finalize};
