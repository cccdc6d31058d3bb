/* The calls that PyTorch 2.16's NCCL backend (nccl2) makes, in its order, but on host memory. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "harness.h"

enum { MAX_COUNT = 6000, MAX_IDS = 4 };

/* PyTorch's store, which carries the ids. */
static struct {
  ncclUniqueId ids[MAX_IDS];
  atomic_int is_set[MAX_IDS];
}* store;

static int blocking;
static unsigned seed;

typedef struct {
  ncclComm_t comm;
  int rank, size;
  /* The watchdog, and what it has seen. */
  pthread_t thread;
  atomic_int stop, error;
} Backend;

static void publish_id(int key) {
  OK(ncclGetUniqueId(&store->ids[key]));
  store->is_set[key] = 1;
}

static ncclUniqueId wait_for_id(int key) {
  while (!store->is_set[key]) nap();
  return store->ids[key];
}

/* Only `ncclInProgress` is followed by a query, so an abort must not return that. */
static ncclResult_t complete(ncclComm_t comm, ncclResult_t result) {
  return result == ncclInProgress ? settle(comm) : result;
}

#define CALL(call) OK(complete(backend->comm, call))

static void* watch(void* argument) {
  Backend* backend = argument;
  for (ncclResult_t state; !backend->stop && !backend->error; nap()) {
    OK(ncclCommGetAsyncError(backend->comm, &state));
    if (state != ncclInProgress) backend->error = state;
  }
  return NULL;
}

static void adopt(Backend* backend, ncclComm_t comm, int place, int count) {
  *backend = (Backend){.comm = comm};
  OK(ncclCommUserRank(comm, &backend->rank) || ncclCommCount(comm, &backend->size));
  CHECK(backend->rank == place && backend->size == count);
  CHECK(pthread_create(&backend->thread, NULL, watch, backend) == 0);
}

static void stop_watchdog(Backend* backend) {
  backend->stop = 1;
  CHECK(pthread_join(backend->thread, NULL) == 0);
}

/* There is no call of ncclCommFinalize. */
static void destroy(Backend* backend) {
  stop_watchdog(backend);
  OK(backend->error);
  OK(ncclCommDestroy(backend->comm));
}

static ncclConfig_t config_named(const char* name) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking, config.commName = name;
  return config;
}

/* A large job has several ids, each made by the first of an equal share of the ranks. */
static void init(Backend* backend, int id_count) {
  ncclConfig_t config = config_named("0");
  ncclUniqueId ids[MAX_IDS];
  ncclComm_t comm = NULL;
  if (rank % (size / id_count) == 0) publish_id(rank / (size / id_count));
  for (int key = 0; key < id_count; key++) ids[key] = wait_for_id(key);
  ncclResult_t result = id_count > 1
                            ? ncclCommInitRankScalable(&comm, size, rank, id_count, ids, &config)
                            : ncclCommInitRankConfig(&comm, size, ids[0], rank, &config);
  CHECK(comm != NULL);
  OK(complete(comm, result));
  adopt(backend, comm, rank, size);
}

/* A split or a shrink is waited for on the parent, and then on the child. */
static void wait_for_child(ncclComm_t parent, ncclResult_t result, ncclComm_t* child, int joins) {
  OK(complete(parent, result));
  CHECK((*child != NULL) == joins);
  if (joins) OK(settle(*child));
}

/* Small whole numbers, whose sums are exact. */
static float value(int of, size_t index) { return (seed + 31 * of + 7 * index) % 1009; }

static float total(const Backend* backend, size_t index) {
  float sum = 0;
  for (int of = 0; of < backend->size; of++) sum += value(of, index);
  return sum;
}

static float input[MAX_COUNT * MAX_RANKS], output[MAX_COUNT * MAX_RANKS];

static void refill(const Backend* backend, size_t count) {
  seed += 13;
  for (size_t i = 0; i < count * backend->size; i++)
    input[i] = value(backend->rank, i), output[i] = -1;
}

#define EXPECT(data, length, expected) \
  for (size_t i = 0; i < (length); i++) CHECK((data)[i] == (expected))

static void on_single_tensors(Backend* backend, size_t count) {
  const ncclComm_t comm = backend->comm;
  const int own = backend->rank, ranks = backend->size, last = ranks - 1;
  refill(backend, count);
  CALL(ncclAllGather(input, output, count, ncclFloat, comm, NULL));
  EXPECT(output, count * ranks, value(i / count, i % count));
  CALL(ncclReduceScatter(input, output, count, ncclFloat, ncclSum, comm, NULL));
  EXPECT(output, count, total(backend, own * count + i));
  CALL(ncclAlltoAll(input, output, count, ncclFloat, comm, NULL));
  EXPECT(output, count * ranks, value(i / count, own * count + i % count));
  CALL(ncclReduce(input, own == last ? input : NULL, count, ncclFloat, ncclSum, last, comm, NULL));
  CALL(ncclBcast(input, count, ncclFloat, last, comm, NULL));
  EXPECT(input, count, total(backend, i));

  /* The operator is a temporary, which is gone before the call is waited for. */
  refill(backend, count);
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, &(float){0.5}, ncclFloat, ncclScalarHostImmediate, comm));
  ncclResult_t result = ncclAllReduce(input, input, count, ncclFloat, op, comm, NULL);
  OK(ncclRedOpDestroy(op, comm));
  CALL(result);
  EXPECT(input, count, total(backend, i) / 2);
}

static void on_lists_of_tensors(Backend* backend, size_t count) {
  const ncclComm_t comm = backend->comm;
  const int own = backend->rank, ranks = backend->size;
  /* An all-gather is a broadcast from each rank. All ranks pass their input to each. */
  refill(backend, count);
  OK(ncclGroupStart());
  for (int root = 0; root < ranks; root++)
    OK(ncclBroadcast(input, output + root * count, count, ncclFloat, root, comm, NULL));
  CALL(ncclGroupEnd());
  EXPECT(output, count * ranks, value(i / count, i % count));

  /* A reduce-scatter is a reduction to each rank. */
  OK(ncclGroupStart());
  for (int root = 0; root < ranks; root++)
    OK(ncclReduce(input + root * count, root == own ? output : NULL, count, ncclFloat, ncclSum,
                  root, comm, NULL));
  CALL(ncclGroupEnd());
  EXPECT(output, count, total(backend, own * count + i));

  /* An uneven all-to-all also sends its empty parts, and its own. An empty tensor is null. */
  refill(backend, count);
  OK(ncclGroupStart());
  for (int peer = 0; peer < ranks; peer++) {
    const size_t sent = own < peer ? 0 : count, received = peer < own ? 0 : count;
    OK(ncclSend(sent ? input + peer * count : NULL, sent, ncclFloat, peer, comm, NULL));
    OK(ncclRecv(received ? output + peer * count : NULL, received, ncclFloat, peer, comm, NULL));
  }
  CALL(ncclGroupEnd());
  EXPECT(output, count * ranks,
         (int)(i / count) < own ? -1 : value(i / count, own * count + i % count));

  /* In a gather and a scatter, only the root uses a group. */
  refill(backend, count);
  if (own == 0) {
    OK(ncclGroupStart());
    for (int peer = 1; peer < ranks; peer++)
      OK(ncclRecv(output + peer * count, count, ncclFloat, peer, comm, NULL));
    CALL(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int peer = 1; peer < ranks; peer++)
      OK(ncclSend(output + peer * count, count, ncclFloat, peer, comm, NULL));
    CALL(ncclGroupEnd());
  } else {
    CALL(ncclSend(input, count, ncclFloat, 0, comm, NULL));
    CALL(ncclRecv(output, count, ncclFloat, 0, comm, NULL));
    EXPECT(output, count, value(own, i));
  }
}

static ncclResult_t barrier(Backend* backend) {
  static float word;
  const ncclComm_t comm = backend->comm;
  return complete(comm, ncclAllReduce(&word, &word, 1, ncclFloat, ncclSum, comm, NULL));
}

static void each_call(Backend* backend) {
  const size_t counts[] = {0, 1 + seed % 100, MAX_COUNT};
  for (int at = 0; at < 3; at++) {
    on_single_tensors(backend, counts[at]);
    on_lists_of_tensors(backend, counts[at]);
  }
  OK(barrier(backend));
}

static void use_a_memory_pool(Backend* backend) {
  const size_t bytes = 1 << 21;
  float* segment;
  void* token;
  ncclWindow_t window = NULL;
  OK(ncclMemAlloc((void**)&segment, bytes));
  OK(ncclCommRegister(backend->comm, segment, bytes, &token));
  CALL(ncclCommWindowRegister(backend->comm, segment, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK(window != NULL);
  segment[0] = 1;
  CALL(ncclAllReduce(segment, segment, 1, ncclFloat, ncclSum, backend->comm, NULL));
  CHECK(segment[0] == backend->size);
  CALL(ncclCommWindowDeregister(backend->comm, window));
  OK(ncclCommDeregister(backend->comm, token) || ncclMemFree(segment));
}

static void a_job_with_a_subgroup(void) {
  Backend world, subgroup;
  /* This is how PyTorch asks for deterministic results. */
  CHECK(setenv("NCCL_ALGO", "^NVLS", 1) == 0);
  init(&world, 2);
  use_a_memory_pool(&world);

  /* The group is [3, 1]. Its colour is its lowest rank, and the name does not outlive the call. */
  const int joins = rank % 2, key = joins ? rank == 1 : rank;
  char* name = strdup("0:split:[3, 1]");
  ncclConfig_t config = config_named(name);
  ncclComm_t child = NULL;
  ncclResult_t result =
      ncclCommSplit(world.comm, joins ? 1 : NCCL_SPLIT_NOCOLOR, key, &child, &config);
  wait_for_child(world.comm, result, &child, joins);
  free(name);
  each_call(&world);
  if (joins) {
    adopt(&subgroup, child, key, 2);
    each_call(&subgroup);
    destroy(&subgroup);
  }
  OK(barrier(&world));
  destroy(&world);
}

/* Returns once the watchdog has seen the death of rank 1, which is what makes PyTorch act. */
static void lose_rank_one(Backend* world) {
  init(world, 1);
  ncclResult_t result = barrier(world);
  if (rank == 1) raise(SIGKILL);
  while (result == ncclSuccess) result = barrier(world);
  while (!world->error) nap();
  CHECK(result == ncclRemoteError && world->error == ncclRemoteError);
  stop_watchdog(world);
}

/* `reconfigure` does not wait for its revoke, and its new communicator never blocks. */
static void reconfigure_with_a_new_id(void) {
  Backend world;
  lose_rank_one(&world);
  ncclResult_t result = ncclCommRevoke(world.comm, NCCL_REVOKE_DEFAULT);
  CHECK(result == ncclSuccess || result == ncclInProgress);
  if (rank == 0) publish_id(1);
  const ncclUniqueId fresh = wait_for_id(1);
  OK(ncclCommAbort(world.comm));

  ncclConfig_t config = config_named("0");
  ncclComm_t comm = NULL;
  config.blocking = 0;
  result = ncclCommInitRankConfig(&comm, 2, fresh, rank / 2, &config);
  OK(complete(comm, result));
  adopt(&world, comm, rank / 2, 2);
  each_call(&world);
  destroy(&world);
}

/* `reconfigure` with TORCH_NCCL2_RECONFIGURE_SHRINK_GROW. `shrink_group` makes the same call. */
static void reconfigure_by_shrinking(void) {
  Backend world;
  lose_rank_one(&world);
  OK(complete(world.comm, ncclCommRevoke(world.comm, NCCL_REVOKE_DEFAULT)));
  ncclConfig_t config = config_named("0");
  ncclComm_t rest = NULL;
  config.blocking = 0;
  ncclResult_t result = ncclCommShrink(world.comm, &(int){1}, 1, &rest, &config, NCCL_SHRINK_ABORT);
  wait_for_child(world.comm, result, &rest, 1);
  OK(ncclCommAbort(world.comm));
  adopt(&world, rest, rank / 2, 2);
  each_call(&world);
  destroy(&world);
}

/* A backend that nobody destroyed is aborted. A peer may still be in its last call then. */
static void an_exit_without_destroy(void) {
  Backend world, *backend = &world;
  init(&world, 1);
  OK(barrier(&world));
  refill(&world, MAX_COUNT);
  CALL(ncclBcast(input, MAX_COUNT, ncclFloat, 0, world.comm, NULL));
  EXPECT(input, MAX_COUNT, value(0, i));
  stop_watchdog(&world);
  OK(ncclCommAbort(world.comm));
}

static void run_job(int count, int victim, void (*body)(void)) {
  memset(store, 0, sizeof *store);
  run_ranks(count, victim, body);
}

int main(void) {
  store = mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(store != MAP_FAILED);
  fprintf(stderr, "seed %u\n", seed = time(NULL));
  for (blocking = 0; blocking < 2; blocking++) {
    run_job(4, -1, a_job_with_a_subgroup);
    run_job(3, 1, reconfigure_with_a_new_id);
    run_job(3, 1, reconfigure_by_shrinking);
    run_job(3, -1, an_exit_without_destroy);
  }
}
