/* Bad arguments are error codes, and leave the communicator working. */
#include "harness.h"

#define REFUSED(call, text) FAILS(call, ncclInvalidArgument, text)

/* Our header leaves out what is not provided. */
#ifdef ALLRING_UNSET_2
ncclResult_t ncclParamGetAllParameterKeys(const char*** table, int* length);
#endif

/* NVIDIA declares these in its headers for device code. */
typedef struct {
  int size, rank, stride;
} Team;
Team ncclTeamWorld(ncclComm_t comm), ncclTeamLsa(ncclComm_t comm), ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, Team team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, Team team, int rank);
int ncclLLA2ACalcSlots(int elements, int element_size);
ncclResult_t ncclLsaBarrierCreateRequirement(Team team, int count, void* handle, void* requirement);

static void bad_init(void) {
  ncclComm_t comm = (ncclComm_t)&id;
  ncclConfig_t blank = {0}, config = NCCL_CONFIG_INITIALIZER;
  REFUSED(ncclGetUniqueId(NULL), "null");
  REFUSED(ncclGetVersion(NULL), "ncclGetVersion: a pointer for a result is null");
  REFUSED(ncclCommInitRank(NULL, 1, id, 0), "null");
  REFUSED(ncclCommInitRank(&comm, 1, (ncclUniqueId){{0}}, 0), "not an allring unique id");
  CHECK(comm == NULL);
  REFUSED(ncclCommInitRank(&comm, 2, id, 2), "rank 2 does not exist");
  REFUSED(ncclCommInitRank(&comm, -1, id, 0), "the size is -1");
  REFUSED(ncclCommInitAll(&comm, INT_MAX, NULL), "at most 4096");
  REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "at least one id");
  REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &blank), "initialiser");
  config.blocking = 2;
  REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking is 2");
  config.blocking = 1, config.minCTAs = 8, config.maxCTAs = 4;
  REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "maxCTAs");
}

static void bad_calls(ncclComm_t comm) {
  int data[8] = {0};
  ncclComm_t made;
  ncclRedOp_t op;
  REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclSum, NULL, NULL), "null or destroyed");
  REFUSED(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, NULL), "no type 12");
  REFUSED(ncclAllReduce(data, data, 1, (ncclDataType_t)-1, ncclSum, comm, NULL), "no type -1");
  REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, comm, NULL), "no operator 5");
  REFUSED(ncclAllReduce(data, data + 1, 2, ncclInt, ncclSum, comm, NULL), "overlap");
  REFUSED(ncclAllGather(data + 1, data, 2, ncclInt, comm, NULL), "overlap");
  REFUSED(ncclAlltoAll(data + 1, data, 2, ncclInt, comm, NULL), "overlap");
  REFUSED(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, NULL), "input is null");
  REFUSED(ncclAllGather(data, data, SIZE_MAX / 2 + 1, ncclInt, comm, NULL), "larger than memory");
  REFUSED(ncclBcast(data, 1, ncclInt, 2, comm, NULL), "rank 2 does not exist");
  REFUSED(ncclSend(data, 1, ncclInt, -1, comm, NULL), "is -1");
  REFUSED(ncclCommSplit(comm, -2, 0, &made, NULL), "colour is -2");
  REFUSED(ncclCommShrink(comm, &rank, 1, &made, NULL, NCCL_SHRINK_ABORT), "cannot exclude rank 0");
  REFUSED(ncclCommRevoke(comm, 1), "flags");
  REFUSED(ncclRedOpCreatePreMulSum(&op, data, ncclInt, (ncclScalarResidence_t)2, comm),
          "residence");
  OK(ncclRedOpCreatePreMulSum(&op, data, ncclInt, ncclScalarHostImmediate, comm));
  REFUSED(ncclAllReduce(data, data, 1, ncclFloat, op, comm, NULL), "the scalar is i32");
  OK(ncclRedOpDestroy(op, comm));
  REFUSED(ncclRedOpDestroy(op, comm), "no operator");
  FAILS(ncclParamGetAllParameterKeys(NULL, NULL), ncclInvalidUsage, "allring does not provide");
  REFUSED(ncclCommSuspend(comm, 2), "flags");
  FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  REFUSED(ncclCommMemStats(comm, (ncclCommMemStat_t)-1, &(uint64_t){0}), "no statistic");
  REFUSED(ncclCommGrow(comm, 9, NULL, 0, &made, NULL), "passes -1");
  REFUSED(ncclCommGrow(NULL, 9, NULL, 8, &made, NULL), "needs the id");
  REFUSED(ncclSetEncryption(NULL), "needs a config");
#if NCCL_VERSION_CODE >= 23100
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = "NVLS";
  FAILS(ncclAllGatherConfig(data, data, 1, ncclInt, comm, NULL, &config), ncclInvalidUsage,
        "algSelection");
#endif

  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  OK(ncclGroupStart());
  OK(ncclBcast(data, 1, ncclInt, 0, comm, NULL));
  REFUSED(ncclBcast(data, 1, ncclInt, 9, comm, NULL), "rank 9");
  REFUSED(ncclGroupEnd(), "rank 9");
}

static void memory(ncclComm_t comm) {
  void *start, *found, *token;
  ncclWindow_t window = (ncclWindow_t)&id;
  OK(ncclMemAlloc(&start, 5000));
  memset(start, 1, 5000);
  OK(ncclCommRegister(comm, start, 5000, &token));
  OK(ncclCommWindowRegister(comm, start, 5000, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclAllReduce(start, start, 5000, ncclUint8, ncclSum, comm, NULL));
  OK(ncclWinGetUserPtr(comm, window, &found));
  CHECK(window != NULL && found == start && ((char*)start)[4999] == 2);
  OK(ncclCommDeregister(comm, token) || ncclCommWindowDeregister(comm, window));
  REFUSED(ncclCommDeregister(comm, token), "not registered");
  REFUSED(ncclCommWindowRegister(comm, NULL, 5000, &window, 0), "null or empty");
  OK(ncclMemFree(start) || ncclMemFree(NULL));
  REFUSED(ncclMemFree(start), "already free");
}

static void teams(ncclComm_t comm) {
  const Team world = ncclTeamWorld(comm), own = ncclTeamLsa(comm), rail = ncclTeamRail(comm);
  CHECK(world.size == size && world.rank == rank && world.stride == 1);
  CHECK(own.size == 1 && own.rank == 0 && memcmp(&rail, &world, sizeof world) == 0);
  CHECK(ncclTeamRankToWorld(comm, own, 0) == rank && ncclTeamRankToWorld(comm, rail, 1) == 1);
  CHECK(ncclTeamRankToLsa(comm, world, rank) == 0);
  FAILS(ncclTeamWorld(NULL).size, 0, "ncclTeamWorld: the communicator is null");
  FAILS(ncclTeamRankToWorld(NULL, world, 0), -1, "ncclTeamRankToWorld: the communicator is null");
  FAILS(ncclLLA2ACalcSlots(1, 8), 0, "ncclLLA2ACalcSlots: allring does not provide");
  FAILS(ncclLsaBarrierCreateRequirement(own, 1, NULL, NULL), ncclInvalidUsage, "does not provide");
}

static void body(void) {
  int number;
  if (rank == 0) bad_init();
  const ncclComm_t comm = join();
  if (rank == 0) bad_calls(comm);
  check_members(comm, rank, 2, 1);
  memory(comm);
  teams(comm);
  OK(ncclGetVersion(&number));
  CHECK(number == NCCL_VERSION(2, 31, 0) &&
        strcmp(pncclGetErrorString(ncclSuccess), "no error") == 0);
  OK(ncclCommDestroy(comm));
  REFUSED(ncclCommCount(comm, &number), "null or destroyed");
  REFUSED(ncclCommDestroy(comm), "null or destroyed");
  REFUSED(ncclCommAbort(comm), "null or destroyed");
  OK(ncclCommDestroy(NULL) || ncclCommAbort(NULL) || ncclCommFinalize(NULL) ||
     ncclCommRevoke(NULL, 0));
}

int main(void) { run_ranks(2, -1, body); }
