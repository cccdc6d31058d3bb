// An NCCL network plugin over loopback TCP. It aborts if its host breaks the interface's rules.
//
// VERSION    the table to export, 6 to 12
// NAME       the table's name
// BLOCKING   connect and accept wait for each other, test reports no size, and a closed connection
//            fails every open request, even one whose data has come
// RELUCTANT  two of three calls give a null connection or request
// SILENT     requests to a lost peer never finish
// STUCK      accept never returns
// FAIL       the name of a function that fails
// DEVICES    how many devices it has; all but the first take host memory, and each is a rail that
//            reaches no other
// LIKE_EFA   every call needs a CUDA context, one thread must do all set-up, and no two calls may
//            move data at once
// GPU_MEMORY the ways in which it takes GPU memory: PTR_CUDA, PTR_DMABUF or both. What it receives
//            there arrives only with a flush, the latest moment that the interface allows.
//
// The variables PLUGIN_REFUSING and PLUGIN_LOSING list the digits of devices that cannot connect,
// and that connect but deliver nothing. After PLUGIN_FLUSHES flushes, a flush does nothing.
// With PLUGIN_DAMAGING, it changes a bit of every large message that it sends from host memory.

#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifndef NAME
#define NAME "Loopback"
#endif
#ifndef BLOCKING
#define BLOCKING 0
#endif
#ifndef RELUCTANT
#define RELUCTANT 0
#endif
#ifndef SILENT
#define SILENT 0
#endif
#ifndef STUCK
#define STUCK 0
#endif
#ifndef LIKE_EFA
#define LIKE_EFA 0
#endif
#ifndef GPU_MEMORY
#define GPU_MEMORY 0
#endif
#ifndef FAIL
#define FAIL ""
#endif
#ifndef DEVICES
#define DEVICES 2
#endif

// Each keeps its arguments only in those versions.
#if VERSION >= 7
#define SINCE_V7(...) __VA_ARGS__
#else
#define SINCE_V7(...)
#endif
#if VERSION >= 10
#define SINCE_V10(...) __VA_ARGS__
#else
#define SINCE_V10(...)
#endif
#if VERSION == 10
#define ONLY_V10(...) __VA_ARGS__
#else
#define ONLY_V10(...)
#endif
#if VERSION >= 11
#define SINCE_V11(...) __VA_ARGS__
#else
#define SINCE_V11(...)
#endif

#if VERSION < 8
typedef int region_size;
#else
typedef size_t region_size;
#endif
#if VERSION < 9
typedef int message_size;
#else
typedef size_t message_size;
#endif

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INTERNAL_ERROR = 3, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { WARN = 2, INFO = 3, TRACE = 5 };
enum { PTR_HOST = 1, PTR_CUDA = 2, PTR_DMABUF = 4, REQUESTS = 8 };

typedef void (*logger)(int level, unsigned long subsystems, const char* file, int line,
                       const char* format, ...);

// The fields that every version starts with.
struct properties {
  const char *name, *pci_path;
  uint64_t guid;
  int ptr_support;
#if VERSION >= 8
  int reg_is_global;
#endif
#if VERSION >= 9
  int force_flush;
#endif
  int speed;
};

struct region {
  char *start, *end;
  char* on_the_way;  // For GPU memory: the NIC's copy of it.
};

struct request {
  struct comm* comm;
  char* data;
  uint32_t room, len;
  size_t moved;  // Of the length and then the data.
  char* flush_to;
};

struct comm {
  int socket, device, regions;
  bool sends;
  struct request requests[REQUESTS], flush;
  unsigned posted, finished, reported, attempts;
};

struct handle {
  struct sockaddr_in address;
  int device;
};

// Copies on a stream of its own, so as not to wait for the kernel that waits for the data.
static void copy_with_cuda(void* to, const void* from, size_t len) {
  static _Thread_local void* stream;
  void* cuda = dlopen("libcuda.so.1", RTLD_NOW);
  int (*create)(void**, unsigned) = dlsym(cuda, "cuStreamCreate");
  int (*copy)(void*, const void*, size_t, void*) = dlsym(cuda, "cuMemcpyAsync");
  int (*finish)(void*) = dlsym(cuda, "cuStreamSynchronize");
  assert(stream || !create(&stream, 1));
  assert(!copy(to, from, len, stream) && !finish(stream));
}

static bool has_cuda_context(void) {
  int (*get)(void**) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent");
  void* current = NULL;
  return !get(&current) && current;
}

// A test without CUDA replaces them.
void (*copy_gpu_memory)(void* to, const void* from, size_t len) = copy_with_cuda;
bool (*has_context)(void) = has_cuda_context;

static logger log_line;
static char context;
static _Thread_local unsigned setup_attempts;

#define LOG(level, ...) log_line(level, 16, __FILE__, __LINE__, __VA_ARGS__)
#define ENTER(function)                           \
  assert(!LIKE_EFA || has_context());             \
  if (!strcmp(FAIL, function)) {                  \
    LOG(WARN, "%s fails on purpose\n", function); \
    return INTERNAL_ERROR;                        \
  }

static bool hesitates(unsigned* attempts) { return RELUCTANT && ++*attempts % 3; }

static bool is_listed(const char* variable, int device) {
  return getenv(variable) && strchr(getenv(variable), '0' + device);
}

static void check_setup_thread(void) {
  static pid_t thread;
  if (!thread) thread = gettid();
  assert(!LIKE_EFA || thread == gettid());
}

static int init(SINCE_V11(void** context_out, uint64_t id, int* traffic_class, )
                    logger log SINCE_V10(, void* profiler)) {
  assert(!log_line);
  log_line = log;
  SINCE_V11(assert(*traffic_class == -1); *context_out = &context;)
  ENTER("init");
  LOG(INFO, "%s v%d is ready after %.1f s", NAME, VERSION, 0.5);
  return SUCCESS;
}

static int devices(int* count) {
  *count = DEVICES;
  return SUCCESS;
}

static int get_properties(int device, struct properties* properties) {
  static const char* names[] = {"lo0", "lo1", "lo2", "lo3"};
  int memory = device ? PTR_HOST | GPU_MEMORY : PTR_CUDA;
  *properties = (struct properties){.name = names[device], .ptr_support = memory, .speed = 1234};
  return SUCCESS;
}

static struct comm* new_comm(int socket, int device, bool sends) {
  struct comm* comm = malloc(sizeof *comm);
  *comm = (struct comm){.socket = socket, .device = device, .sends = sends};
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  return comm;
}

static int close_comm(struct comm* comm) {
  ENTER("close");
  assert(!comm->regions);
  close(comm->socket);
  free(comm);
  return SUCCESS;
}

static int close_send(struct comm* comm) {
  assert(comm->sends);
  return close_comm(comm);
}

static int close_receive(struct comm* comm) {
  assert(!comm->sends);
  return close_comm(comm);
}

static int start_listening(SINCE_V11(void* given, ) int device, struct handle* handle,
                           struct comm** listener) {
  assert(device > 0 && device < DEVICES SINCE_V11(&&given == &context));
  ENTER("listen");
  int own = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | (BLOCKING ? 0 : SOCK_NONBLOCK), 0);
  check_setup_thread();
  struct sockaddr_in* address = &handle->address;
  *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  handle->device = device;
  socklen_t len = sizeof *address;
  if (bind(own, address, len) || listen(own, 1) || getsockname(own, address, &len)) {
    close(own);
    return SYSTEM_ERROR;
  }
  *listener = new_comm(own, device, false);
  return SUCCESS;
}

static int connect_to(SINCE_V11(void* given, ) int device,
                      ONLY_V10(int* traffic_class, ) struct handle* handle,
                      struct comm** comm SINCE_V7(, void** offload)) {
  assert(device > 0 && device < DEVICES SINCE_V11(&&given == &context) SINCE_V7(&&!*offload));
  ONLY_V10(assert(*traffic_class == -1);)
  ENTER("connect");
  check_setup_thread();
  if (device != handle->device || is_listed("PLUGIN_REFUSING", device)) return REMOTE_ERROR;
  *comm = NULL;
  if (hesitates(&setup_attempts)) return SUCCESS;
  int own = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(own, &handle->address, sizeof handle->address) ||
      (BLOCKING && read(own, &(char){0}, 1) != 1)) {
    close(own);
    return REMOTE_ERROR;
  }
  *comm = new_comm(own, device, true);
  return SUCCESS;
}

static int accept_from(struct comm* listener, struct comm** comm SINCE_V7(, void** offload)) {
  SINCE_V7(assert(!*offload);)
  ENTER("accept");
  check_setup_thread();
  while (STUCK) pause();
  *comm = NULL;
  if (hesitates(&setup_attempts)) return SUCCESS;
  int own = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
  if (own < 0) return errno == EAGAIN ? SUCCESS : SYSTEM_ERROR;
  if (BLOCKING) send(own, "", 1, MSG_NOSIGNAL);
  *comm = new_comm(own, listener->device, false);
  return SUCCESS;
}

static int add_region(struct comm* comm, char* data, size_t size, int kind,
                      struct region** region) {
  assert((uintptr_t)data % 4096 == 0 && size % 4096 == 0);
  *region = malloc(sizeof **region);
  **region = (struct region){data, data + size, kind == PTR_CUDA ? malloc(size) : NULL};
  comm->regions++;
  return SUCCESS;
}

static int register_memory(struct comm* comm, char* data, region_size size, int kind,
                           struct region** region) {
  assert(kind == PTR_HOST || kind == (GPU_MEMORY & PTR_CUDA));
  ENTER("regMr");
  if (kind == PTR_CUDA) LOG(INFO, "registering peer memory");
  return add_region(comm, data, size, kind, region);
}

static int register_dma_buf(struct comm* comm, char* data, size_t size, int kind, uint64_t offset,
                            int descriptor, struct region** region) {
  assert(GPU_MEMORY & PTR_DMABUF && kind == PTR_CUDA && !offset);
  assert(lseek(descriptor, 0, SEEK_END) >= (off_t)size);
  ENTER("regMrDmaBuf");
  LOG(INFO, "registering a dma-buf");
  return add_region(comm, data, size, kind, region);
}

static int deregister_memory(struct comm* comm, struct region* region) {
  comm->regions--;
  free(region->on_the_way);
  free(region);
  return SUCCESS;
}

static char* as_the_nic_sees_it(char* data, struct region* region) {
  return region->on_the_way ? region->on_the_way + (data - region->start) : data;
}

static int post(struct comm* comm, char* data, size_t size, struct region* region,
                struct request** request) {
  assert(region->start <= data && data + size <= region->end);
  assert(comm->posted - comm->reported < REQUESTS);
  *request = NULL;
  if (hesitates(&comm->attempts)) return SUCCESS;
  *request = &comm->requests[comm->posted++ % REQUESTS];
  **request = (struct request){
      .comm = comm, .data = as_the_nic_sees_it(data, region), .room = size, .len = size};
  if (comm->sends && region->on_the_way) {
    LOG(TRACE, "reading %zu bytes of a GPU", size);
    copy_gpu_memory((*request)->data, data, size);
  }
  return SUCCESS;
}

static int isend(struct comm* comm, char* data, message_size size, int tag, struct region* region,
                 SINCE_V10(void* profile, ) struct request** request) {
  assert(comm->sends);
  ENTER("isend");
  LOG(TRACE, "sending %zu bytes", (size_t)size);
  if (size > 20000 && !region->on_the_way && getenv("PLUGIN_DAMAGING")) data[size / 2] ^= 0x40;
  return post(comm, data, size, region, request);
}

static int irecv(struct comm* comm, int count, char** data, message_size* sizes, int* tags,
                 struct region** regions, SINCE_V10(void** profiles, ) struct request** request) {
  assert(!comm->sends && count == 1 && !*request SINCE_V10(&&!*profiles));
  ENTER("irecv");
  return post(comm, *data, *sizes, *regions, request);
}

static int iflush(struct comm* comm, int count, char** data, int* sizes, struct region** regions,
                  struct request** request) {
  assert(!comm->sends && count == 1 && (*regions)->on_the_way && !comm->flush.flush_to);
  ENTER("iflush");
  static atomic_int flushes;
  *request = NULL;
  if (getenv("PLUGIN_FLUSHES") && flushes++ >= atoi(getenv("PLUGIN_FLUSHES"))) return SUCCESS;
  char* received = as_the_nic_sees_it(*data, *regions);
  comm->flush = (struct request){.comm = comm, .data = received, .len = *sizes, .flush_to = *data};
  *request = &comm->flush;
  return SUCCESS;
}

// A flush is done at the second time of asking.
static int test_flush(struct request* flush, int* done) {
  *done = flush->moved++ > 0;
  if (*done) {
    LOG(TRACE, "writing %u bytes of a GPU", flush->len);
    copy_gpu_memory(flush->flush_to, flush->data, flush->len);
    flush->flush_to = NULL;
  }
  return SUCCESS;
}

// Moves the data of open requests, in order, until the socket would block.
static int advance(struct comm* comm) {
  while (comm->finished != comm->posted) {
    struct request* request = &comm->requests[comm->finished % REQUESTS];
    size_t header = sizeof request->len, moved = request->moved;
    if (moved >= header && request->len > request->room) return INVALID_USAGE;
    char* at = moved < header ? (char*)&request->len + moved : request->data + (moved - header);
    size_t left = (moved < header ? header : header + request->len) - moved;
    if (!left) {
      comm->finished++;
      continue;
    }
    ssize_t step = comm->sends ? send(comm->socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                               : recv(comm->socket, at, left, MSG_DONTWAIT);
    if (step < 0 && errno == EAGAIN) break;
    if (step <= 0) return SILENT ? SUCCESS : REMOTE_ERROR;
    request->moved += step;
  }
  return SUCCESS;
}

static int test(struct request* request, int* done, int* size) {
  struct comm* comm = request->comm;
  if (request->flush_to) return test_flush(request, done);
  assert(comm->reported != comm->posted && request == &comm->requests[comm->reported % REQUESTS]);
  ENTER("test");
  static atomic_int callers;
  assert(++callers == 1 || !LIKE_EFA);
  int status = is_listed("PLUGIN_LOSING", comm->device) ? SUCCESS : advance(comm);
  callers--;
  *done = comm->reported != comm->finished;
  if (status != SUCCESS && (BLOCKING || !*done)) {
    LOG(WARN, "the connection broke");
    return status;
  }
  if (*done && !BLOCKING) *size = request->len;
  comm->reported += *done;
  return SUCCESS;
}

#define TABLE_OF(version) ncclNetPlugin_v##version
#define TABLE(version) TABLE_OF(version)

// Every field is a pointer. Those that later versions add stay null.
const void* TABLE(VERSION)[22] = {
    NAME,
    init,
    devices,
    get_properties,
    start_listening,
    connect_to,
    accept_from,
    register_memory,
    register_dma_buf,
    deregister_memory,
    isend,
    irecv,
    iflush,
    test,
    close_send,
    close_receive,
    close_comm,
};
