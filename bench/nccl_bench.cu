// Times a collective through NCCL's C API, with every rank on GPU 0, and checks its results.
// Whichever libnccl.so.2 is loaded is the library under test. compare_nccl.py builds and runs it.
//
//   nccl_bench threads|processes RANKS COLLECTIVE f32|bf16 MAX_CTAS CALLS time|overlap BYTES...
//
// BYTES is the size of a rank's larger buffer. For MAX_CTAS and CALLS, 0 means the default. With
// SEPARATE_HOSTS set, each process claims to be a host of its own.
//
// Prints lines of "bytes name microseconds". Each time is the median over batches of the time for
// one call, from a barrier until every rank's streams have drained.
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call)                                                  \
  do {                                                               \
    if (int code = (int)(call)) {                                    \
      fprintf(stderr, "line %d: %s -> %d\n", __LINE__, #call, code); \
      _exit(1);                                                      \
    }                                                                \
  } while (0)

enum Collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL };

struct Settings {
  bool processes;
  int ranks;
  Collective collective;
  bool bf16;
  int max_ctas;
  int calls;
  bool overlap;
  std::vector<size_t> sizes;
};

struct Shared {
  pthread_barrier_t barrier;
  ncclUniqueId id;
};
static Shared* shared;

static void barrier() { pthread_barrier_wait(&shared->barrier); }

// Scattered whole numbers, so small that bf16 holds the sum of 16 exactly.
__device__ float input(int rank, size_t index) {
  const size_t mixed = (index * 64 + rank + 1) * 0x9e3779b97f4a7c15;
  return float((mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15 >> 60) + 1;
}

// `part` is the count that the call was given.
__device__ float expected(Collective collective, int rank, int ranks, size_t part, size_t index) {
  if (collective == ALL_GATHER) return input(index / part, index % part);
  if (collective == ALL_TO_ALL) return input(index / part, rank * part + index % part);
  float sum = 0;
  for (int peer = 0; peer < ranks; peer++)
    sum += input(peer, collective == REDUCE_SCATTER ? rank * part + index : index);
  return sum;
}

constexpr int BLOCKS = 256, THREADS = 256;

template <class Element>
__global__ void fill(Element* data, size_t count, int rank, float scale = 1, float offset = 0) {
  for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS)
    data[i] = input(rank, i) * scale + offset;
}

// Spoils the output too, so that the next check needs a new one.
template <class Element>
__global__ void verify(Element* data, size_t count, Collective collective, int rank, int ranks,
                       size_t part, int* wrong) {
  for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS) {
    if (float(data[i]) != expected(collective, rank, ranks, part, i)) *wrong = 1;
    data[i] = -1.0f;
  }
}

static double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// A bf16 matrix product on a stream of its own.
struct Product {
  static constexpr int SIDE = 8192;
  static constexpr size_t COUNT = size_t(SIDE) * SIDE;
  cublasHandle_t blas;
  cudaStream_t stream;
  cudaEvent_t start, end;
  __nv_bfloat16* matrices;

  Product() {
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&end));
    CHECK(cublasCreate(&blas));
    CHECK(cublasSetStream(blas, stream));
    CHECK(cudaMalloc(&matrices, 3 * COUNT * sizeof *matrices));
    fill<<<BLOCKS, THREADS, 0, stream>>>(matrices, 2 * COUNT, 0, 0.13f, -1.1f);
    run();
  }

  // Returns its microseconds.
  double run() {
    const float one = 1, zero = 0;
    float milliseconds;
    CHECK(cudaEventRecord(start, stream));
    CHECK(cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, matrices,
                       CUDA_R_16BF, SIDE, matrices + COUNT, CUDA_R_16BF, SIDE, &zero,
                       matrices + 2 * COUNT, CUDA_R_16BF, SIDE, CUBLAS_COMPUTE_32F,
                       CUBLAS_GEMM_DEFAULT));
    CHECK(cudaEventRecord(end, stream));
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&milliseconds, start, end));
    return milliseconds * 1000;
  }
};

template <class Element>
struct Rank {
  const Settings& settings;
  const int rank;
  Element *in, *out;
  int* wrong;
  cudaStream_t stream;
  ncclComm_t comm;
  size_t bytes = 0;

  Rank(const Settings& settings, int rank) : settings(settings), rank(rank) {
    const size_t most = *std::max_element(settings.sizes.begin(), settings.sizes.end());
    CHECK(cudaSetDevice(0));
    if (rank == 0) CHECK(ncclGetUniqueId(&shared->id));
    CHECK(cudaMalloc(&in, most));
    CHECK(cudaMalloc(&out, most));
    CHECK(cudaMallocHost(&wrong, sizeof *wrong));
    *wrong = 0;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    fill<<<BLOCKS, THREADS, 0, stream>>>(in, most / sizeof(Element), rank);
    CHECK(cudaMemsetAsync(out, 0xff, most, stream));
    CHECK(cudaStreamSynchronize(stream));
    barrier();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (settings.max_ctas > 0) config.minCTAs = 1, config.maxCTAs = settings.max_ctas;
    CHECK(ncclCommInitRankConfig(&comm, settings.ranks, shared->id, rank, &config));
  }

  size_t part() const {
    return bytes / sizeof(Element) / (settings.collective == ALL_REDUCE ? 1 : settings.ranks);
  }

  ncclResult_t call() const {
    const ncclDataType_t type = settings.bf16 ? ncclBfloat16 : ncclFloat;
    switch (settings.collective) {
      case ALL_GATHER:
        return ncclAllGather(in, out, part(), type, comm, stream);
      case REDUCE_SCATTER:
        return ncclReduceScatter(in, out, part(), type, ncclSum, comm, stream);
      case ALL_TO_ALL:
        return ncclAlltoAll(in, out, part(), type, comm, stream);
      default:
        return ncclAllReduce(in, out, part(), type, ncclSum, comm, stream);
    }
  }

  void report(const char* name, double microseconds) const {
    if (rank == 0) printf("%zu %s %.2f\n", bytes, name, microseconds), fflush(stdout);
  }

  // Reports the time for a call, where `batch` enqueues `calls` of them, and checks the output.
  template <class Batch>
  void measure(const char* name, int calls, Batch batch) const {
    std::vector<double> times;
    for (int round = 0; round < 6; round++) {
      barrier();
      const auto start = std::chrono::steady_clock::now();
      batch();
      CHECK(cudaStreamSynchronize(stream));
      barrier();
      const std::chrono::duration<double, std::micro> took =
          std::chrono::steady_clock::now() - start;
      if (round > 0) times.push_back(took.count() / calls);
    }
    const bool gathers = settings.collective == ALL_GATHER || settings.collective == ALL_TO_ALL;
    verify<<<BLOCKS, THREADS, 0, stream>>>(out, part() * (gathers ? settings.ranks : 1),
                                           settings.collective, rank, settings.ranks, part(),
                                           wrong);
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(stream));
    CHECK(*wrong);
    barrier();
    report(name, median(times));
  }

  void time_eager_and_graph() const {
    const int usual = settings.processes || bytes >= 16ul << 20 ? 20 : 400;
    const int calls = settings.calls > 0 ? settings.calls : usual;
    const auto eager = [&] {
      for (int i = 0; i < calls; i++) CHECK(call());
    };
    measure("eager", calls, eager);

    cudaGraph_t graph;
    cudaGraphExec_t instance;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    eager();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&instance, graph, 0));
    CHECK(cudaGraphUpload(instance, stream));
    CHECK(cudaStreamSynchronize(stream));
    measure("graph", calls, [&] { CHECK(cudaGraphLaunch(instance, stream)); });
    CHECK(cudaGraphExecDestroy(instance));
    CHECK(cudaGraphDestroy(graph));
  }

  // Rank 0 multiplies, first alone and then just after each rank has enqueued one call.
  void time_overlap(Product* product) const {
    std::vector<double> alone, beside;
    measure("call", 1, [&] { CHECK(call()); });
    for (int round = 0; product && round < 6; round++) alone.push_back(product->run());
    measure("both", 1, [&] {
      CHECK(call());
      barrier();
      if (product) beside.push_back(product->run());
    });
    if (!product) return;
    report("product-alone", median(alone));
    report("product-beside", median(beside));
  }

  void run() {
    Product* product = settings.overlap && rank == 0 ? new Product : nullptr;
    barrier();
    for (size_t size : settings.sizes) {
      bytes = size;
      settings.overlap ? time_overlap(product) : time_eager_and_graph();
    }
    barrier();
    CHECK(ncclCommDestroy(comm));
  }
};

static void run_rank(const Settings& settings, int rank) {
  settings.bf16 ? Rank<__nv_bfloat16>(settings, rank).run() : Rank<float>(settings, rank).run();
}

// The position of `word` among `choices`.
static int choice(const std::string& word, const std::vector<std::string>& choices) {
  const auto found = std::find(choices.begin(), choices.end(), word);
  if (found == choices.end()) fprintf(stderr, "%s is not a choice\n", word.c_str()), exit(2);
  return found - choices.begin();
}

int main(int argc, char** argv) {
  if (argc < 9) return fprintf(stderr, "the top of nccl_bench.cu lists the arguments\n"), 2;
  Settings settings{
      choice(argv[1], {"threads", "processes"}) == 1,
      atoi(argv[2]),
      Collective(choice(argv[3], {"all-reduce", "all-gather", "reduce-scatter", "all-to-all"})),
      choice(argv[4], {"f32", "bf16"}) == 1,
      atoi(argv[5]),
      atoi(argv[6]),
      choice(argv[7], {"time", "overlap"}) == 1};
  for (int i = 8; i < argc; i++) settings.sizes.push_back(strtoull(argv[i], nullptr, 0));

  shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared == MAP_FAILED);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  CHECK(pthread_barrier_init(&shared->barrier, &attributes, settings.ranks));

  if (!settings.processes) {
    std::vector<std::thread> threads;
    for (int rank = 0; rank < settings.ranks; rank++)
      threads.emplace_back(run_rank, settings, rank);
    for (auto& thread : threads) thread.join();
    return 0;
  }
  for (int rank = 0; rank < settings.ranks; rank++) {
    const pid_t child = fork();
    CHECK(child < 0);
    if (child > 0) continue;
    if (getenv("SEPARATE_HOSTS")) setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
    run_rank(settings, rank);
    _exit(0);
  }
  // The others would wait at a barrier for a rank that has failed, so the caller must end them.
  for (int status; wait(&status) > 0;)
    if (status != 0) return 1;
  return 0;
}
