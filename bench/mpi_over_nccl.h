// The few MPI calls that mpi_bench.c makes, over allring's C ABI, so that one program times both.
// MPI_Init forks RANKS ranks, and pins each to a core if there are enough, as MPI's launchers do.
// With SHARED_BUFFERS=1 the buffers come from ncclMemAlloc.
#define _GNU_SOURCE
#include <nccl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef ncclComm_t MPI_Comm;
static MPI_Comm MPI_COMM_WORLD;
static int shared_buffers;

static void require(int succeeded, const char* what) {
  if (succeeded) return;
  fprintf(stderr, "%s failed: %s\n", what, ncclGetLastError(NULL));
  exit(1);
}

#define NCCL(function, ...) require(function(__VA_ARGS__) == ncclSuccess, #function)

#define MPI_IN_PLACE NULL
#define MPI_SUM ncclSum
#define MPI_MAX ncclMax
#define MPI_FLOAT ncclFloat32
#define MPI_DOUBLE ncclFloat64
#define MPI_Datatype ncclDataType_t
#define MPI_Abort(comm, status) exit(status)
#define MPI_Comm_rank(comm, rank) NCCL(ncclCommUserRank, comm, rank)
#define MPI_Comm_size(comm, size) NCCL(ncclCommCount, comm, size)
#define MPI_Bcast(data, count, type, root, comm) \
  NCCL(ncclBcast, data, count, type, root, comm, NULL)
#define MPI_Reduce_scatter_block(from, to, count, type, op, comm) \
  NCCL(ncclReduceScatter, from, to, count, type, op, comm, NULL)
#define MPI_Allgather(from, count, type, to, same_count, same_type, comm) \
  NCCL(ncclAllGather, from, to, count, type, comm, NULL)
#define MPI_Alltoall(from, count, type, to, same_count, same_type, comm) \
  NCCL(ncclAlltoAll, from, to, count, type, comm, NULL)

static void MPI_Allreduce(const void* from, void* to, int count, MPI_Datatype type, ncclRedOp_t op,
                          MPI_Comm comm) {
  NCCL(ncclAllReduce, from ? from : to, to, count, type, op, comm, NULL);
}

static void MPI_Barrier(MPI_Comm comm) {
  float nothing = 0;
  MPI_Allreduce(MPI_IN_PLACE, &nothing, 1, MPI_FLOAT, MPI_SUM, comm);
}

static double MPI_Wtime(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void pin(int rank, int size) {
  cpu_set_t allowed, own;
  require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
  if (size > CPU_COUNT(&allowed)) return;
  int core = 0;
  for (int skipped = 0; !CPU_ISSET(core, &allowed) || skipped++ < rank;) core++;
  CPU_ZERO(&own);
  CPU_SET(core, &own);
  require(sched_setaffinity(0, sizeof own, &own) == 0, "sched_setaffinity");
}

static void MPI_Init(int* argc, char*** argv) {
  const char *ranks = getenv("RANKS"), *shared = getenv("SHARED_BUFFERS");
  int size = ranks ? atoi(ranks) : 2, rank = 0, ids[2];
  shared_buffers = shared && atoi(shared);
  require(pipe(ids) == 0, "pipe");
  for (int child = 1; child < size && rank == 0; child++)
    if (fork() == 0) rank = child;
  pin(rank, size);
  ncclUniqueId id;
  if (rank == 0) NCCL(ncclGetUniqueId, &id);
  for (int child = 1; child < size && rank == 0; child++)
    require(write(ids[1], &id, sizeof id) == sizeof id, "write");
  close(ids[1]);
  require(rank == 0 || read(ids[0], &id, sizeof id) == sizeof id, "read");
  NCCL(ncclCommInitRank, &MPI_COMM_WORLD, size, id, rank);
}

static void MPI_Finalize(void) {
  NCCL(ncclCommDestroy, MPI_COMM_WORLD);
  for (int status; wait(&status) > 0;) require(status == 0, "a rank");
}

static void* allocate(size_t bytes) {
  void* start = NULL;
  if (!shared_buffers) return malloc(bytes);
  NCCL(ncclMemAlloc, &start, bytes);
  return start;
}

static void release(void* start) {
  if (shared_buffers)
    NCCL(ncclMemFree, start);
  else
    free(start);
}
