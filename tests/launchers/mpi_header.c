/* Uses allring_mpi.h on all ranks and on every other rank. The argument "mpi" or "nccl" makes a
 * checked call fail. */
#include <allring_mpi.h>
#include <string.h>

static void compare_sums(MPI_Comm ranks, int value) {
  ncclComm_t comm;
  int ours, theirs;
  ALLRING_NCCL_CHECK(allringCommInitMpi(&comm, ranks));
  ALLRING_NCCL_CHECK(ncclAllReduce(&value, &ours, 1, ncclInt, ncclSum, comm, NULL));
  ALLRING_MPI_CHECK(MPI_Allreduce(&value, &theirs, 1, MPI_INT, MPI_SUM, ranks));
  ALLRING_NCCL_CHECK(ncclCommDestroy(comm));
  if (ours != theirs) allringAbortJob();
}

int main(int argc, char** argv) {
  MPI_Comm half;
  int rank;
  ALLRING_MPI_CHECK(MPI_Init(&argc, &argv));
  ALLRING_MPI_CHECK(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  ALLRING_MPI_CHECK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  if (argc > 1 && strcmp(argv[1], "mpi") == 0) {
    ALLRING_MPI_CHECK(MPI_Bcast(&rank, 1, MPI_INT, 99, MPI_COMM_WORLD));
  }
  if (argc > 1 && strcmp(argv[1], "nccl") == 0) ALLRING_NCCL_CHECK(ncclGetUniqueId(NULL));
  ALLRING_MPI_CHECK(MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half));
  compare_sums(MPI_COMM_WORLD, rank + 1);
  compare_sums(half, rank + 1);
  ALLRING_MPI_CHECK(MPI_Comm_free(&half));
  ALLRING_MPI_CHECK(MPI_Finalize());
  printf("rank %d ok\n", rank);
  return 0;
}
