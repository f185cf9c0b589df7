/* Preloaded, it makes NCCL's proxy thread unable to send once STALL_SENDS is in the environment. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>

ssize_t send(int socket, const void *data, size_t length, int flags) {
  char thread[16] = "";
  if (getenv("STALL_SENDS") && !prctl(PR_GET_NAME, thread) && !strncmp(thread, "NCCL Progress", 13))
    return errno = EAGAIN, -1;
  return ((ssize_t(*)(int, const void *, size_t, int))dlsym(RTLD_NEXT, "send"))(socket, data, length, flags);
}
