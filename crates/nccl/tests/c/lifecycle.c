/* Each way of making and ending a communicator. */
#include <pthread.h>

#include "harness.h"

static ncclConfig_t non_blocking(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

static void one_thread_drives_three_ranks(void) {
  ncclComm_t comms[3], parts[3];
  for (int grouped = 0; grouped < 2; grouped++) {
    int data[3] = {1, 10, 100};
    OK(ncclGroupStart());
    if (!grouped) OK(ncclCommInitAll(comms, 3, NULL));
    for (int at = 0; grouped && at < 3; at++) OK(ncclCommInitRank(&comms[at], 3, id, at));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int at = 0; at < 3; at++) OK(ncclCommSplit(comms[at], at % 2, 0, &parts[at], NULL));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int at = 0; at < 3; at++)
      OK(ncclAllReduce(&data[at], &data[at], 1, ncclInt, ncclSum, parts[at], NULL));
    OK(ncclGroupEnd());
    CHECK(data[0] == 101 && data[1] == 10 && data[2] == 101);
    OK(ncclGroupStart());
    for (int at = 0; at < 3; at++) OK(ncclCommDestroy(comms[at]) || ncclCommAbort(parts[at]));
    OK(ncclGroupEnd());
  }
}

static void nothing_blocks(void) {
  ncclConfig_t config = non_blocking();
  ncclComm_t comm, part, rest = NULL;
  CHECK(ncclCommInitRankScalable(&comm, size, rank, 1, &id, &config) == ncclInProgress);
  OK(settle(comm));
  check_members(comm, rank, 3, 3);

  CHECK(ncclCommSplit(comm, rank == 2 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &part, NULL) ==
        ncclInProgress);
  OK(settle(comm));
  /* Rank 1 sends only after a call that rank 0 makes once its receive has returned. */
  int word = 0;
  if (rank == 0) {
    CHECK(ncclRecv(&word, 1, ncclInt, 1, comm, NULL) == ncclInProgress);
    check_members(part, 1, 2, 1);
  } else if (rank == 1) {
    check_members(part, 0, 2, 1);
    word = 5;
    CHECK(ncclSend(&word, 1, ncclInt, 0, comm, NULL) == ncclInProgress);
  }
  OK(settle(comm));
  CHECK(rank == 2 ? part == NULL : word == 5);

  if (rank > 0) {
    CHECK(ncclCommShrink(comm, &(int){0}, 1, &rest, NULL, NCCL_SHRINK_DEFAULT) == ncclInProgress);
    OK(settle(comm));
    check_members(rest, rank - 1, 2, 3);
  }
  check_members(comm, rank, 3, 3);
  CHECK(ncclCommFinalize(comm) == ncclInProgress);
  OK(settle(comm));
  OK(ncclCommDestroy(comm) || ncclCommDestroy(part) || ncclCommDestroy(rest));
}

static void* abort_soon(void* comm) {
  for (int naps = 0; naps < 100; naps++) nap();
  OK(ncclCommAbort(comm));
  return NULL;
}

static void abort_ends_an_init_and_a_call(void) {
  ncclConfig_t config = non_blocking();
  ncclComm_t comms[2];
  ncclResult_t state;
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
  OK(ncclCommGetAsyncError(comms[0], &state));
  CHECK(state == ncclInProgress);
  abort_soon(comms[0]);
  CHECK(ncclCommInitRank(&comms[1], 2, id, 1) == ncclRemoteError && comms[1] == NULL);

  pthread_t thread;
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  OK(ncclBcast(&size, 1, ncclInt, 1, comms[0], NULL));
  CHECK(pthread_create(&thread, NULL, abort_soon, comms[0]) == 0);
  FAILS(ncclGroupEnd(), ncclRemoteError, "rank 0 aborted");
  CHECK(pthread_join(thread, NULL) == 0);
  OK(ncclCommDestroy(comms[1]));
}

static void survivors_carry_on(void) {
  ncclComm_t comm = join(), rest, again;
  int data = 1;
  void* token;
  OK(ncclCommRegister(comm, &data, sizeof data, &token));
  ncclResult_t result = ncclAllReduce(&data, &data, 1, ncclInt, ncclMax, comm, NULL);
  if (rank == 1) raise(SIGKILL);
  while (result == ncclSuccess)
    result = ncclAllReduce(&data, &data, 1, ncclInt, ncclMax, comm, NULL);
  FAILS(result, ncclRemoteError, "rank 1 (pid");
  FAILS(settle(comm), ncclRemoteError, "rank 1 (pid");
  OK(ncclCommDeregister(comm, token));
  OK(ncclCommShrink(comm, &(int){1}, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  check_members(rest, rank / 2, 2, 2);

  /* So that neither rank revokes a call that the other is still in. */
  OK(ncclCommShrink(rest, NULL, 0, &again, NULL, NCCL_SHRINK_DEFAULT));
  OK(ncclCommRevoke(rest, NCCL_REVOKE_DEFAULT));
  OK(settle(rest));
  FAILS(ncclBcast(&data, 1, ncclInt, 0, rest, NULL), ncclRemoteError, "revoked");
  FAILS(ncclCommFinalize(rest), ncclInvalidUsage, "revoked");
  OK(ncclCommSplit(rest, 0, -rank, &comm, NULL));
  check_members(comm, 1 - rank / 2, 2, 2);
  OK(ncclCommDestroy(rest) || ncclCommDestroy(again) || ncclCommDestroy(comm));
}

static void an_idle_rank_finalizes_after_a_peer_has_given_up(void) {
  const ncclComm_t comm = join();
  int word = 0;
  if (rank == 0) {
    /* The revocation may reach this rank before its send has returned. */
    ncclSend(&word, 1, ncclInt, 1, comm, NULL);
    while (settle(comm) == ncclSuccess) nap();
    OK(ncclCommFinalize(comm) || settle(comm));
  } else {
    OK(ncclRecv(&word, 1, ncclInt, 0, comm, NULL) || ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  }
  OK(ncclCommDestroy(comm));
}

static void a_mismatch_shows_both_calls(void) {
  const ncclComm_t comm = join();
  float data[3] = {0};
  FAILS(ncclAllReduce(data, data, 2 + rank, ncclFloat, ncclSum, comm, NULL), ncclInvalidUsage,
        "rank 0 called #1 all-reduce(2 x f32, sum), but rank 1 called #1 all-reduce(3 x f32, sum)");
  OK(ncclCommAbort(comm));
}

static void a_name_in_the_config_reaches_the_trace(void) {
  char path[] = "/tmp/allring-trace-XXXXXX", trace[4096] = "";
  int file = mkstemp(path);
  setenv("ALLRING_TRACE", path, 1);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.commName = "tensor parallel";
  ncclComm_t comm;
  ncclResult_t made = ncclCommInitRankConfig(&comm, size, id, rank, &config);
  unlink(path);
  float value = 1;
  CHECK(made == ncclSuccess);
  CHECK(ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, comm, NULL) == ncclSuccess);
  CHECK(ncclCommDestroy(comm) == ncclSuccess);
  CHECK(read(file, trace, sizeof trace - 1) > 0 && strstr(trace, "tensor parallel"));
  close(file);
}

static void variables_set_blocking_and_the_deadline(void) {
  ncclComm_t comm;
  CHECK(setenv("NCCL_COMM_BLOCKING", "0", 1) == 0 && setenv("ALLRING_TIMEOUT", "300ms", 1) == 0);
  CHECK(ncclCommInitRank(&comm, 2, id, 0) == ncclInProgress);
  FAILS(settle(comm), (ncclResult_t)8, "timed out");
  OK(ncclCommDestroy(comm));
}

static void what_nccl_ignores_is_ignored(void) {
  CHECK(setenv("NCCL_COMM_BLOCKING", "2", 1) == 0 && setenv("NCCL_MAX_CTAS", "0", 1) == 0);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  /* These fields came after this version. */
  config.version = NCCL_VERSION(2, 16, 0), config.minCTAs = 0, config.netName = (char*)1;
  ncclComm_t comm;
  OK(ncclCommInitRankConfig(&comm, size, id, rank, &config) || ncclCommDestroy(comm));
}

void ncclResetDebugInitInternal(void);

static void a_config_asks_for_a_network(void) {
  char path[] = "/tmp/allring-log-XXXXXX", log[4096] = "";
  int file = mkstemp(path);
  setenv("NCCL_DEBUG_FILE", path, 1), setenv("NCCL_HOSTID", rank ? "one" : "two", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  ncclResetDebugInitInternal();
  unlink(path);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.netName = "Absent";
  ncclComm_t comm;
  OK(ncclCommInitRankConfig(&comm, size, id, rank, &config));
  check_members(comm, rank, 2, 1);
  OK(ncclCommDestroy(comm));
  CHECK(read(file, log, sizeof log - 1) > 0 && strstr(log, "asks for Absent"));
  close(file);
}

static int grow_ids[2];

/* Its newcomer never comes. */
static void abort_a_grow(ncclComm_t parent) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t polled, child;
  config.blocking = 0;
  OK(ncclCommSplit(parent, 0, 0, &polled, &config));
  if (rank == 0) OK(ncclCommGetUniqueId(polled, &id));
  CHECK(ncclCommGrow(polled, 3, rank == 0 ? &id : NULL, -1, &child, NULL) == ncclInProgress);
  OK(ncclCommAbort(child));
  OK(settle(polled));
  check_members(polled, rank, 2, 1);
  OK(ncclCommDestroy(polled));
}

/* Rank 2 joins the other two, on another host, and all encrypt. */
static void an_encrypted_job_grows_and_is_suspended(void) {
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  ncclComm_t world = join(), parent, grown;
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK, encryption.psk = "short";
  FAILS(ncclSetEncryption(&encryption), ncclInvalidArgument, "at least 16");
  encryption.psk = "0123456789abcdef0123456789abcdef";
  OK(ncclSetEncryption(&encryption));
  setenv("NCCL_HOSTID", rank < 2 ? "old" : "new", 1);
  if (rank == 0) OK(ncclGetUniqueId(&id));
  OK(ncclBcast(&id, sizeof id, ncclChar, 0, world, NULL));
  OK(ncclCommDestroy(world));

  if (rank == 2) {
    CHECK(read(grow_ids[0], &id, sizeof id) == sizeof id);
    OK(ncclCommGrow(NULL, 3, &id, rank, &grown, NULL));
  } else {
    OK(ncclCommInitRank(&parent, 2, id, rank));
    abort_a_grow(parent);
    if (rank == 1) OK(ncclCommGetUniqueId(parent, &id));
    if (rank == 1) CHECK(write(grow_ids[1], &id, sizeof id) == sizeof id);
    OK(ncclCommGrow(parent, 3, rank == 1 ? &id : NULL, -1, &grown, NULL));
    check_members(parent, rank, 2, 1);
    OK(ncclCommDestroy(parent));
  }
  uint64_t is_suspended;
  OK(ncclCommSuspend(grown, NCCL_SUSPEND_MEM));
  CHECK(!ncclCommMemStats(grown, ncclStatGpuMemSuspended, &is_suspended) && is_suspended);
  OK(ncclCommResume(grown));
  CHECK(!ncclCommMemStats(grown, ncclStatGpuMemSuspended, &is_suspended) && !is_suspended);
  check_members(grown, rank, 3, 3);
  OK(ncclCommDestroy(grown));
}

int main(void) {
  CHECK(pipe(grow_ids) == 0);
  run_ranks(3, -1, an_encrypted_job_grows_and_is_suspended);
  run_ranks(2, -1, a_config_asks_for_a_network);
  run_ranks(1, -1, what_nccl_ignores_is_ignored);
  run_ranks(1, -1, one_thread_drives_three_ranks);
  run_ranks(3, -1, nothing_blocks);
  run_ranks(1, -1, abort_ends_an_init_and_a_call);
  run_ranks(3, 1, survivors_carry_on);
  run_ranks(2, -1, an_idle_rank_finalizes_after_a_peer_has_given_up);
  run_ranks(2, -1, a_mismatch_shows_both_calls);
  run_ranks(1, -1, a_name_in_the_config_reaches_the_trace);
  run_ranks(1, -1, variables_set_blocking_and_the_deadline);
}
