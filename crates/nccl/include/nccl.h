/* allring's implementation of NCCL's C API. It declares what works; docs/nccl.md lists the rest.
 * It needs no CUDA, and includes CUDA's runtime header where there is one. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st* cudaStream_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 31
#define NCCL_PATCH 0
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23100
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage, /* Also mismatched calls, and whatever allring does not provide. */
  ncclRemoteError,  /* A rank died, fell silent, left or aborted. */
  ncclInProgress,
  ncclTimeout,
  ncclNumResults
} ncclResult_t;

typedef enum {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum,
  ncclProd,
  ncclMax,
  ncclMin,
  ncclAvg,
  ncclNumOps,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Start from NCCL_CONFIG_INITIALIZER. The fields after `blocking` are hints. */
typedef struct {
  size_t size;
  unsigned int magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched,
      graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig,
      rmaEagerInit, hostCftMode;
} ncclConfig_t;

#define ALLRING_UNSET_2 INT_MIN, INT_MIN
#define ALLRING_UNSET_4 ALLRING_UNSET_2, ALLRING_UNSET_2
#define NCCL_CONFIG_INITIALIZER                                                               \
  {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, ALLRING_UNSET_4, NULL,            \
   ALLRING_UNSET_2,      NULL,           ALLRING_UNSET_4,   ALLRING_UNSET_4, ALLRING_UNSET_4, \
   ALLRING_UNSET_2}

/* Start from NCCL_COLLCONFIG_INITIALIZER. All are hints, and a forced `algSelection` is an error.
 */
typedef struct {
  size_t size;
  unsigned int magic, version;
  struct ncclConfigExt* ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection, CTAPolicy;
  uint64_t userProfilerTag;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER \
  {sizeof(ncclCollConfig_t),        \
   NCCL_API_MAGIC,                  \
   NCCL_VERSION_CODE,               \
   NULL,                            \
   ALLRING_UNSET_4,                 \
   NULL,                            \
   1,                               \
   INT_MIN,                         \
   0}

/* Each function has a twin for profilers, whose name starts with p. */
#define ALLRING_API(name, ...)    \
  ncclResult_t name(__VA_ARGS__); \
  ncclResult_t p##name(__VA_ARGS__)

ALLRING_API(ncclGetVersion, int* version);
const char* ncclGetErrorString(ncclResult_t result);
const char* pncclGetErrorString(ncclResult_t result);
/* The process's latest failure, with the ranks at fault. Valid until this thread asks again. */
const char* ncclGetLastError(ncclComm_t comm);
const char* pncclGetLastError(ncclComm_t comm);
/* Reads NCCL_DEBUG and its relatives again. */
void ncclResetDebugInit(void);
void pncclResetDebugInit(void);

/* One process makes an id and hands it to all ranks. A rank uses its thread's current device. */
ALLRING_API(ncclGetUniqueId, ncclUniqueId* id);
ALLRING_API(ncclCommInitRank, ncclComm_t* made, int size, ncclUniqueId id, int rank);
ALLRING_API(ncclCommInitRankConfig, ncclComm_t* made, int size, ncclUniqueId id, int rank,
            ncclConfig_t* config);
ALLRING_API(ncclCommInitRankScalable, ncclComm_t* made, int size, int rank, int idCount,
            ncclUniqueId* ids, ncclConfig_t* config);
/* With no list, rank r takes device r, or none on a machine that has no GPU. */
ALLRING_API(ncclCommInitAll, ncclComm_t* made, int size, const int* devices);
/* Every rank calls a split, and only the ranks that remain call a shrink. */
ALLRING_API(ncclCommSplit, ncclComm_t comm, int colour, int key, ncclComm_t* made,
            ncclConfig_t* config);
ALLRING_API(ncclCommShrink, ncclComm_t comm, int* excluded, int count, ncclComm_t* made,
            ncclConfig_t* config, int flags);

/* Finalize and destroy wait for this rank's calls, and revoke and abort end them. After destroy and
 * abort the handle is invalid. */
ALLRING_API(ncclCommFinalize, ncclComm_t comm);
ALLRING_API(ncclCommDestroy, ncclComm_t comm);
ALLRING_API(ncclCommRevoke, ncclComm_t comm, int flags);
ALLRING_API(ncclCommAbort, ncclComm_t comm);

ALLRING_API(ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* state);
ALLRING_API(ncclCommCount, const ncclComm_t comm, int* size);
ALLRING_API(ncclCommUserRank, const ncclComm_t comm, int* rank);
/* Gives -1 on a machine that has no GPU. */
ALLRING_API(ncclCommCuDevice, const ncclComm_t comm, int* device);

/* Allocates on the current device, or on the host if there is no GPU. Registering is never needed.
 */
ALLRING_API(ncclMemAlloc, void** start, size_t bytes);
ALLRING_API(ncclMemFree, void* start);
ALLRING_API(ncclCommRegister, const ncclComm_t comm, void* start, size_t bytes, void** token);
ALLRING_API(ncclCommDeregister, const ncclComm_t comm, void* token);
ALLRING_API(ncclCommWindowRegister, ncclComm_t comm, void* start, size_t bytes,
            ncclWindow_t* window, int flags);
ALLRING_API(ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window);
ALLRING_API(ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void** start);

/* A scalar on the host is read now, and one on the device each time that a call runs. */
ALLRING_API(ncclRedOpCreatePreMulSum, ncclRedOp_t* made, void* scalar, ncclDataType_t type,
            ncclScalarResidence_t residence, ncclComm_t comm);
ALLRING_API(ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm);

/* `count` is the number of elements in one rank's part. A call on pageable host memory ignores its
 * stream. */
ALLRING_API(ncclAllReduce, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclBroadcast, const void* input, void* output, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclReduce, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclAllGather, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclReduceScatter, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclAlltoAll, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclGather, const void* input, void* output, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclScatter, const void* input, void* output, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclBcast, void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
            cudaStream_t stream);
ALLRING_API(ncclSend, const void* input, size_t count, ncclDataType_t type, int peer,
            ncclComm_t comm, cudaStream_t stream);
ALLRING_API(ncclRecv, void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            cudaStream_t stream);

ALLRING_API(ncclAllReduceConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ALLRING_API(ncclBroadcastConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ALLRING_API(ncclReduceConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
            const ncclCollConfig_t* config);
ALLRING_API(ncclAllGatherConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ALLRING_API(ncclReduceScatterConfig, const void* input, void* output, size_t count,
            ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
            const ncclCollConfig_t* config);
ALLRING_API(ncclAlltoAllConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ALLRING_API(ncclGatherConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ALLRING_API(ncclScatterConfig, const void* input, void* output, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);

/* Calls between these are made together, at the outermost end. Groups belong to a thread. */
ALLRING_API(ncclGroupStart, void);
ALLRING_API(ncclGroupEnd, void);

#undef ALLRING_API

#ifdef __cplusplus
}
#endif
#endif
