/* Preloaded, it makes the first step of printing native stacks crash or, with -DBLOCK, block. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

sighandler_t signal(int number, sighandler_t handler) {
  if (number != SIGRTMAX) return ((sighandler_t(*)(int, sighandler_t))dlsym(RTLD_NEXT, "signal"))(number, handler);
#ifdef BLOCK
  write(2, "sabotage: blocking\n", 19);
  for (;;) pause();
#endif
  abort();
}
