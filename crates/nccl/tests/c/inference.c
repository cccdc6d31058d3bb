/* Windows, one-sided calls, estimates, and the calls of allring.h. */
#include <allring.h>
#include <stdint.h>

#include "harness.h"

#define REFUSED(call, text) FAILS(call, ncclInvalidArgument, text)

static void one_sided(ncclComm_t comm) {
  enum { LEN = 5000 };
  static int input[LEN];
  int* memory;
  ncclWindow_t window;
  const size_t part = sizeof input;
  OK(ncclMemAlloc((void**)&memory, size * part));
  OK(ncclGroupStart() || ncclCommWindowRegister(comm, memory, size * part, &window, 0) ||
     ncclGroupEnd());
  for (int round = 1; round <= 3; round++) {
    ncclWaitSignalDesc_t waits[MAX_RANKS];
    for (int i = 0; i < LEN; i++) input[i] = i * round + rank;
    OK(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) {
      OK(ncclPutSignal(input, LEN, ncclInt, peer, window, rank * part, 0, 0, 0, comm, NULL));
      OK(ncclSignal(peer, 0, 0, 0, comm, NULL));
      waits[peer] = (ncclWaitSignalDesc_t){.opCnt = 2, .peer = peer};
    }
    OK(ncclGroupEnd() || ncclWaitSignal(size, waits, comm, NULL));
    for (int i = 0; i < size * LEN; i++) CHECK(memory[i] == i % LEN * round + i / LEN);
    check_members(comm, rank, size, 3);
  }
  REFUSED(ncclPutSignal(input, 1, ncclInt, 0, window, size * part - 3, 0, 0, 0, comm, NULL),
          "outside the window");
  REFUSED(ncclSignal(0, 1, 0, 0, comm, NULL), "must be 0");
  REFUSED(ncclSignal(size, 0, 0, 0, comm, NULL), "rank 3");
  REFUSED(ncclWaitSignal(1, NULL, comm, NULL), "null");
  /* The window keeps memory that is freed too early. */
  OK(ncclMemFree(memory));
  check_members(comm, rank, size, 3);
  ncclWaitSignalDesc_t previous = {.opCnt = 1, .peer = (rank + size - 1) % size};
  OK(ncclPutSignal(input, LEN, ncclInt, (rank + 1) % size, window, 0, 0, 0, 0, comm, NULL));
  OK(ncclWaitSignal(1, &previous, comm, NULL) || ncclCommWindowDeregister(comm, window));
  REFUSED(ncclPutSignal(input, 1, ncclInt, 0, window, 0, 0, 0, 0, comm, NULL), "not registered");
  REFUSED(ncclCommWindowDeregister(comm, window), "not registered");
}

static float estimate(ncclComm_t comm, float* data, size_t count) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart() || ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

/* Only one rank asks, so a call that was really made would be a mismatch. */
static void estimates(ncclComm_t comm) {
  static float data[1 << 22] = {1};
  if (rank == 0) {
    const float small = estimate(comm, data, 1), large = estimate(comm, data, 1 << 22);
    CHECK(small > 0 && large > 20 * small && data[0] == 1);
    OK(ncclGroupStart());
    REFUSED(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), "initialiser");
  }
  check_members(comm, rank, size, 3);
}

static void narrowing(ncclComm_t comm) {
  /* In bf16, each input alone would round to 1, and their sum to 3. */
  const float input[3] = {1.003f, 1.003f, 1.003f};
  const uint16_t above_three = 0x4041;
  uint16_t output[3] = {0};
  OK(allringReduceScatterNarrow(input, output, 1, ncclBfloat16, ncclSum, comm, NULL));
  CHECK(output[0] == above_three && output[1] == 0);
  OK(allringAllReduceNarrow(input, output, 3, ncclBfloat16, ncclSum, comm, NULL));
  CHECK(output[2] == above_three);
  REFUSED(allringAllReduceNarrow(input, output, 1, ncclInt, ncclSum, comm, NULL), "narrowed");
}

static void fused(ncclComm_t comm) {
  float data[4] = {1, -1, 2, 2}, residual[4] = {1, -1, 2, 2}, weight[2] = {448, 2}, scales[2];
  uint8_t quantized[4];
  allringRmsNorm_t norm = {residual, weight, 2, 0, 1, quantized, scales};
  OK(allringAllReduceRmsNorm(data, data, 2, ncclFloat, ncclFloat, &norm, comm, NULL));
  CHECK(memcmp(residual, (float[]){4, -4, 8, 8}, sizeof residual) == 0);
  CHECK(memcmp(data, (float[]){448, -2, 448, 2}, sizeof data) == 0);
  CHECK(memcmp(quantized, "\x7e\xc0\x7e\x40", 4) == 0 && scales[0] == 1 && scales[1] == 1);
  REFUSED(allringAllReduceRmsNorm(data, data, 2, ncclFloat, ncclFloat, NULL, comm, NULL), "null");
  norm.residual = data;
  REFUSED(allringAllReduceRmsNorm(data, data, 2, ncclFloat, ncclFloat, &norm, comm, NULL),
          "overlaps");
}

static void body(void) {
  const ncclComm_t comm = join();
  one_sided(comm), estimates(comm), narrowing(comm), fused(comm);
  OK(ncclCommDestroy(comm));
}

int main(void) { run_ranks(3, -1, body); }
