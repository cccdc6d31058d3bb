/* The calls of allring's libnccl.so that NCCL lacks. They work in groups, in graphs and on host
 * memory, as NCCL's calls do. docs/inference.md describes them. */
#ifndef ALLRING_H_
#define ALLRING_H_

#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The arrays are where the call's buffers are, and none may overlap another. */
typedef struct {
  void* residual;     /* As long as the output, and of its type. It is updated. */
  const void* weight; /* One row, of that type. */
  size_t hidden;      /* The elements in a row. */
  float epsilon;
  int perRow; /* Whether the call stores a scale for each row, instead of reading one for all. */
  void* quantized; /* Unless it is null, it gets the output over the scale, as fp8 e4m3. */
  float* scales;
} allringRmsNorm_t;

/* Sums the inputs, adds that to the residual, and stores the RMSNorm of each of the residual's rows
 * in the output. That is bf16, f16 or f32. The input has the same type, or is f32. */
ncclResult_t allringAllReduceRmsNorm(const void* input, void* output, size_t rows,
                                     ncclDataType_t inputType, ncclDataType_t outputType,
                                     const allringRmsNorm_t* norm, ncclComm_t comm,
                                     cudaStream_t stream);

/* These reduce f32, and round only the result, to f16 or bf16. They cannot be in place. */
ncclResult_t allringAllReduceNarrow(const float* input, void* output, size_t count,
                                    ncclDataType_t outputType, ncclRedOp_t op, ncclComm_t comm,
                                    cudaStream_t stream);
ncclResult_t allringReduceScatterNarrow(const float* input, void* output, size_t count,
                                        ncclDataType_t outputType, ncclRedOp_t op, ncclComm_t comm,
                                        cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
