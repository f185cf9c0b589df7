// Preloaded into a rank, it strikes at a chosen call of the C library. See campaign/faults.py.
//
// Its order is in the file `orders/LAUNCH-ATTEMPT-RANK`, as `KIND POINT COUNT DELAY`: strike DELAY
// microseconds after passing POINT for the COUNTth time. What it does and sees goes into `ledger`.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define IS(text, word) (strcmp(text, word) == 0)

static char who[64], kind[64], point[32];
static int count, delay, ledger = -1, is_python;
static pid_t rank_pid, reaper;
// Taken by a strike or by the exit, so that no strike is recorded which the exit outruns.
static atomic_flag fate;

static void note(const char *event, const char *detail) {
  char line[512];
  if (write(ledger, line, snprintf(line, sizeof line, "%s %s %s\n", who, event, detail)) < 0) abort();
}

static void hang(void) {
  for (;;) pause();
}

static void signal_launcher(int number) {
  FILE *file;
  pid_t launcher;
  while (!(file = fopen("launcher", "r"))) usleep(1000);
  if (fscanf(file, "%d", &launcher) == 1 && launcher > 1) kill(launcher, number);
}

// Returns only for a Python exception, which is the caller's to raise, or when the rank lives on.
static int strike(void) {
  if (atomic_flag_test_and_set(&fate)) return 0;
  // It keeps the rank's sockets open, in a session of its own, and is deaf to SIGTERM.
  if (IS(kind, "orphan") && syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
    setsid();
    signal(SIGTERM, SIG_IGN);
    hang();
  }
  note("struck", kind);
  if (IS(kind, "kill") || IS(kind, "orphan")) kill(rank_pid, SIGKILL);
  if (IS(kind, "stop")) kill(rank_pid, SIGSTOP);
  if (IS(kind, "segv")) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
  if (IS(kind, "abort")) abort();
  if (IS(kind, "exit")) _exit(3);
  if (IS(kind, "quit")) _exit(0);
  if (IS(kind, "hang")) hang();
  if (IS(kind, "reaper") && getppid() == reaper) kill(reaper, SIGKILL), hang();
  if (IS(kind, "launcher-kill")) signal_launcher(SIGKILL), hang();
  if (IS(kind, "launcher-term")) signal_launcher(SIGTERM), hang();
  atomic_flag_clear(&fate);
  return IS(kind, "raise");
}

static void *strike_later(void *unused) {
  usleep(delay);
  strike();
  return unused;
}

// A Python job calls this itself.
int pass(const char *here) {
  if (syscall(SYS_gettid) != rank_pid || !IS(point, here) || --count != 0) return 0;
  pthread_t thread;
  if (delay == 0) return strike();
  pthread_create(&thread, NULL, strike_later, NULL);
  return 0;
}

static void pass_natively(const char *here) {
  if (!is_python) pass(here);
}

static void on_term(int number) {
  strike();
  signal(number, SIG_DFL);
  raise(number);
}

static void on_exit_of_rank(void) {
  pass_natively("exit");
  while (getpid() == rank_pid && atomic_flag_test_and_set(&fate)) usleep(1000);
}

// Every process of an attempt shares a lock, so one that outlives its attempt is seen by the next.
static void check_predecessor(const char *launch, int attempt) {
  char path[64];
  struct flock ours = {.l_type = F_RDLCK}, theirs = {.l_type = F_WRLCK};
  snprintf(path, sizeof path, "orders/%s-%d.lock", launch, attempt);
  fcntl(open(path, O_RDWR | O_CREAT, 0600), F_OFD_SETLK, &ours);
  snprintf(path, sizeof path, "orders/%s-%d.lock", launch, attempt - 1);
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (fcntl(file, F_OFD_GETLK, &theirs) == 0 && theirs.l_type != F_UNLCK) note("overlap", "-");
}

__attribute__((constructor)) static void begin(void) {
  const char *launch = getenv("LAUNCH"), *rank = getenv("RANK");
  int attempt = atoi(getenv("TORCHELASTIC_RESTART_COUNT")) + 1;
  unsetenv("LD_PRELOAD");
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  rank_pid = getpid(), reaper = getppid(), is_python = !!dlsym(RTLD_DEFAULT, "Py_Initialize");
  snprintf(who, sizeof who, "%s %d %s", launch, attempt, rank);
  ledger = open("ledger", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  note("folder", getenv("RANKWARDEN_RANK_DIR"));
  check_predecessor(launch, attempt);

  char path[64];
  snprintf(path, sizeof path, "orders/%s-%d-%s", launch, attempt, rank);
  FILE *order = fopen(path, "re");
  if (order && fscanf(order, "%63s %31s %d %d", kind, point, &count, &delay) != 4) abort();
  if (IS(point, "term")) signal(SIGTERM, on_term);
  atexit(on_exit_of_rank);
  pass("start");
}

int listen(int socket, int backlog) {
  struct stat status;
  char inode[32];
  fstat(socket, &status);
  snprintf(inode, sizeof inode, "%llu", (unsigned long long)status.st_ino);
  note("socket", inode);
  int result = REAL(listen)(socket, backlog);
  pass_natively("rendezvous");
  return result;
}

ssize_t send(int socket, const void *bytes, size_t length, int flags) {
  pass_natively("rendezvous");
  return REAL(send)(socket, bytes, length, flags);
}

ssize_t recv(int socket, void *bytes, size_t length, int flags) {
  pass_natively("rendezvous");
  return REAL(recv)(socket, bytes, length, flags);
}

ssize_t writev(int file, const struct iovec *parts, int length) {
  pass_natively("collective");
  return REAL(writev)(file, parts, length);
}

// The demo trainer's `--step-time 1ms`.
int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
  if (time->tv_sec == 0 && time->tv_nsec == 1000000) pass_natively("step");
  return REAL(clock_nanosleep)(clock, flags, time, left);
}

int rename(const char *from, const char *to) {
  if (strstr(to, "checkpoints/")) pass_natively("checkpoint");
  return REAL(rename)(from, to);
}
