/* The time of each callback of the plugin in NCCL_PROFILER_PLUGIN, beside callbacks that do nothing.
 * See docs/performance.md. Both are called as NCCL calls them, through version 5 of the interface.
 * With the arguments RATE START SECONDS it is instead one rank of a healthy job, for sidecar.py. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
  uint64_t type;
  void *parent;
  int rank;
  uint64_t seq;
  const char *function;
  void *buffers[2];
  size_t count;
  int root;
  const char *data_type;
  uint8_t channels;
  void *rest[3];
} Descriptor;

typedef struct {
  const char *name;
  int (*init)(void **, uint64_t, int *, const char *, int, int, int, void *);
  int (*start)(void *, void **, Descriptor *);
  int (*stop)(void *);
  int (*state)(void *, int, size_t *);
} Profiler;

enum { COLL = 2, PROXY_OP = 8, STEP = 16, KERNEL = 64, SEND_WAIT = 9, CALLS = 9, BATCH = 256, ROUNDS = 4001 };

static int no_start(void *context, void **handle, Descriptor *event) { *handle = event; return 0; }
static int no_stop(void *handle) { return 0; }
static int no_state(void *handle, int state, size_t *bytes) { return 0; }
static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* Nanoseconds for each call of a batch, since the last lap. */
static double lap(void) {
  static struct timespec last;
  struct timespec before = last;
  clock_gettime(CLOCK_MONOTONIC, &last);
  return ((last.tv_sec - before.tv_sec) * 1e9 + (last.tv_nsec - before.tv_nsec)) / BATCH;
}

/* Runs `rate` collectives a second from `start`, on the monotonic clock, which keeps the ranks in step. */
static int load(Profiler *plugin, void *context, double rate, double start, double seconds) {
  Descriptor coll = {COLL, .function = "AllReduce", .count = 1024, .data_type = "ncclFloat32", .channels = 1};
  Descriptor kernel = {KERNEL};
  for (struct timespec now; coll.seq < rate * seconds; usleep(1000)) {
    clock_gettime(CLOCK_MONOTONIC, &now);
    double due = (now.tv_sec + now.tv_nsec / 1e9 - start) * rate;
    for (void *running; coll.seq < due && coll.seq < rate * seconds; coll.seq++) {
      plugin->start(context, &kernel.parent, &coll);
      plugin->stop(kernel.parent);
      plugin->start(context, &running, &kernel);
      plugin->stop(running);
    }
  }
  printf("%llu\n", (unsigned long long)coll.seq);
  return 0;
}

int main(int count, char **words) {
  const char *path = getenv("NCCL_PROFILER_PLUGIN");
  void *library = path ? dlopen(path, RTLD_NOW) : NULL, *context, *colls[BATCH], *kernels[BATCH];
  if (!library) return fputs("run this under `rankwarden run --`\n", stderr), 1;
  static Profiler empty = {"empty", NULL, no_start, no_stop, no_state};
  Profiler *volatile both[] = {&empty, dlsym(library, "ncclProfiler_v5")};
  static int mask;
  int is_load = count == 4, ranks = is_load ? atoi(getenv("WORLD_SIZE")) : 2;
  both[1]->init(&context, 1, &mask, NULL, 1, ranks, is_load ? atoi(getenv("RANK")) : 0, NULL);
  if (!(mask & KERNEL)) return fputs("the plugin is not recording kernels\n", stderr), 1;
  if (is_load) return load(both[1], context, atof(words[1]), atof(words[2]), atof(words[3]));

  static double times[2][CALLS][ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    for (int side = 0; side < 2; side++) {
      Profiler *plugin = both[side];
      Descriptor coll = {COLL, .seq = (uint64_t)round * BATCH, .function = "AllReduce", .count = 1024, .data_type = "ncclFloat32", .channels = 1};
      Descriptor kernel = {KERNEL};
      lap();
      for (int i = 0; i < BATCH; i++, coll.seq++) plugin->start(context, &colls[i], &coll);
      times[side][0][round] = lap();
      for (int i = 0; i < BATCH; i++) plugin->stop(colls[i]);
      times[side][1][round] = lap();
      for (int i = 0; i < BATCH; i++) kernel.parent = colls[i], plugin->start(context, &kernels[i], &kernel);
      times[side][2][round] = lap();
      for (int i = 0; i < BATCH; i++) plugin->stop(kernels[i]);
      times[side][3][round] = lap();
      Descriptor transfer = {PROXY_OP}, step = {STEP};
      int details[] = {getpid(), 0, 1, 1, 0, 1}; /* pid, channel, peer, steps, chunk, sending */
      size_t bytes = 4096;
      memcpy(&transfer.seq, details, sizeof details);
      lap();
      for (int i = 0; i < BATCH; i++) transfer.parent = colls[i], plugin->start(context, &colls[i], &transfer);
      times[side][4][round] = lap();
      for (int i = 0; i < BATCH; i++) step.parent = colls[i], plugin->start(context, &kernels[i], &step);
      times[side][5][round] = lap();
      for (int i = 0; i < BATCH; i++) plugin->state(kernels[i], SEND_WAIT, &bytes);
      times[side][6][round] = lap();
      for (int i = 0; i < BATCH; i++) plugin->stop(kernels[i]);
      times[side][7][round] = lap();
      for (int i = 0; i < BATCH; i++) plugin->stop(colls[i]);
      times[side][8][round] = lap();
    }
  }
  const char *names[] = {"Coll start", "Coll stop", "KernelCh start", "KernelCh stop", "ProxyOp start",
                         "ProxyStep start", "ProxyStep state", "ProxyStep stop", "ProxyOp stop"};
  printf("%-15s %8s %12s   (median ns)\n", "callback", both[0]->name, both[1]->name);
  for (int call = 0; call < CALLS; call++) {
    for (int side = 0; side < 2; side++) qsort(times[side][call], ROUNDS, sizeof(double), by_value);
    printf("%-15s %8.1f %12.1f\n", names[call], times[0][call][ROUNDS / 2], times[1][call][ROUNDS / 2]);
  }
  return 0;
}
