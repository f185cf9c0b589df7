// A stand-in for libnvidia-ml.so.1 with three GPUs, driven by files in the working directory.
//
//   users-N   the id of the process on GPU N; `seen-N` appears once that has been asked for
//   xids-N    Xids for GPU N to raise; the file is removed when they have been taken
//   lost-N    GPU N is lost: calls about it fail, and so does at once a wait on a set that holds it
//   waits     grows by a byte with each wait
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { GPUS = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, LOST = 15, XID = 8 };
typedef unsigned long long u64;
typedef struct { int number; FILE *xids; } Gpu;
typedef struct { int holds[GPUS]; } Set;
typedef struct { Gpu *gpu; u64 type, data; unsigned instances[2]; } Event;
typedef struct { unsigned pid; u64 memory; unsigned instances[2]; } Process;
typedef struct { char legacy[16]; unsigned numbers[5]; char address[32]; } Pci;

static Gpu gpus[GPUS] = {{0}, {1}, {2}};

static const char *file(const char *kind, Gpu *gpu) {
  static char name[32];
  sprintf(name, "%s-%d", kind, gpu->number);
  return name;
}

static int state(Gpu *gpu) { return access(file("lost", gpu), F_OK) ? 0 : LOST; }

static void append(const char *name) {
  FILE *to = fopen(name, "ae");
  fputc('.', to);
  fclose(to);
}

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { return state(*gpu = &gpus[index]); }
int nvmlDeviceGetSupportedEventTypes(Gpu *gpu, u64 *types) { return *types = XID, state(gpu); }
int nvmlEventSetCreate(Set **set) { return *set = calloc(1, sizeof(Set)), 0; }
int nvmlEventSetFree(Set *set) { return free(set), 0; }

int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, Set *set) {
  set->holds[gpu->number] = 1;
  return state(gpu);
}

int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *pci) {
  sprintf(pci->address, "00000000:0%d:00.0", gpu->number);
  return state(gpu);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *processes) {
  if (state(gpu)) return LOST;
  FILE *users = fopen(file("users", gpu), "re");
  unsigned pid;
  *count = users && fscanf(users, "%u", &pid) == 1;
  if (users) fclose(users);
  if (!*count) return 0;
  if (!processes) return INSUFFICIENT_SIZE;
  processes->pid = pid;
  append(file("seen", gpu));
  return 0;
}

static int next_xid(Gpu *gpu, u64 *xid) {
  if (!gpu->xids && !(gpu->xids = fopen(file("xids", gpu), "re"))) return 0;
  if (fscanf(gpu->xids, "%llu", xid) == 1) return 1;
  fclose(gpu->xids);
  gpu->xids = NULL;
  unlink(file("xids", gpu));
  return 0;
}

int nvmlEventSetWait_v2(Set *set, Event *event, unsigned milliseconds) {
  append("waits");
  for (unsigned waited = 0; waited < milliseconds; waited += 10, usleep(10000)) {
    for (Gpu *gpu = gpus; gpu < gpus + GPUS; gpu++) {
      if (!set->holds[gpu->number]) continue;
      if (state(gpu)) return LOST;
      if (next_xid(gpu, &event->data)) return event->gpu = gpu, event->type = XID, 0;
    }
  }
  return TIMEOUT;
}
