/* Makes an NCCL communicator from an MPI communicator. It works with any MPI, in C and C++:
 *
 *   ncclComm_t comm;
 *   ALLRING_NCCL_CHECK(allringCommInitMpi(&comm, MPI_COMM_WORLD));
 */
#ifndef ALLRING_MPI_H_
#define ALLRING_MPI_H_

#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

/* If the call fails, these print it with its file, line and error, and abort the MPI job.
 * ncclInProgress is no failure. MPI returns errors only under MPI_ERRORS_RETURN. */
#define ALLRING_MPI_CHECK(call) allringCheckMpi((call), #call, __FILE__, __LINE__)
#define ALLRING_NCCL_CHECK(call) allringCheckNccl((call), #call, __FILE__, __LINE__)

static inline int allringMpiIsRunning(void) {
  int initialized = 0, finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized && !finalized;
}

static inline void allringAbortJob(void) {
  if (allringMpiIsRunning()) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  exit(EXIT_FAILURE);
}

static inline void allringCheckMpi(int code, const char* call, const char* file, int line) {
  char text[MPI_MAX_ERROR_STRING] = "MPI is not running";
  int length;
  if (code == MPI_SUCCESS) return;
  if (allringMpiIsRunning()) MPI_Error_string(code, text, &length);
  fprintf(stderr, "%s:%d: %s failed with code %d: %s\n", file, line, call, code, text);
  allringAbortJob();
}

static inline void allringCheckNccl(ncclResult_t code, const char* call, const char* file,
                                    int line) {
  if (code == ncclSuccess || code == ncclInProgress) return;
  fprintf(stderr, "%s:%d: %s failed with code %d: %s: %s\n", file, line, call, (int)code,
          ncclGetErrorString(code), ncclGetLastError(NULL));
  allringAbortJob();
}

/* Gives every rank of `ranks` a new id. All must call it, and all return the same result. */
static inline ncclResult_t allringGetUniqueIdMpi(ncclUniqueId* id, MPI_Comm ranks) {
  int rank, result = ncclSuccess;
  ALLRING_MPI_CHECK(MPI_Comm_rank(ranks, &rank));
  if (rank == 0) result = ncclGetUniqueId(id);
  ALLRING_MPI_CHECK(MPI_Bcast(&result, 1, MPI_INT, 0, ranks));
  if (result == ncclSuccess) ALLRING_MPI_CHECK(MPI_Bcast(id, sizeof *id, MPI_BYTE, 0, ranks));
  return (ncclResult_t)result;
}

/* Makes a communicator of `ranks`, in the same order. All must call it. */
static inline ncclResult_t allringCommInitMpi(ncclComm_t* comm, MPI_Comm ranks) {
  ncclUniqueId id;
  int rank, size;
  ncclResult_t result = allringGetUniqueIdMpi(&id, ranks);
  if (result != ncclSuccess) return result;
  ALLRING_MPI_CHECK(MPI_Comm_rank(ranks, &rank));
  ALLRING_MPI_CHECK(MPI_Comm_size(ranks, &size));
  return ncclCommInitRank(comm, size, id, rank);
}

#endif
