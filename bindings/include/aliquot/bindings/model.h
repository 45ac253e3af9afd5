// The C interface to models. Link `aliquot-model-c` and `aliquot-c`.
//
// Errors are as in aliquot.h. Any number of threads may run one model at once. A state belongs to
// one thread at a time. Functions that destroy a handle ignore null.
#ifndef ALIQUOT_BINDINGS_MODEL_H_
#define ALIQUOT_BINDINGS_MODEL_H_

#include "aliquot/bindings/aliquot.h"

#ifdef __cplusplus
extern "C" {
#endif

// Numbered as in ONNX.
typedef enum aliquot_type {
  ALIQUOT_UNKNOWN_TYPE = 0,
  ALIQUOT_FLOAT32 = 1,
  ALIQUOT_UINT8 = 2,
  ALIQUOT_INT8 = 3,
  ALIQUOT_UINT16 = 4,
  ALIQUOT_INT16 = 5,
  ALIQUOT_INT32 = 6,
  ALIQUOT_INT64 = 7,
  ALIQUOT_BOOL = 9,
  ALIQUOT_FLOAT16 = 10,
  ALIQUOT_FLOAT64 = 11,
  ALIQUOT_UINT32 = 12,
  ALIQUOT_UINT64 = 13,
  ALIQUOT_COMPLEX64 = 14,
  ALIQUOT_COMPLEX128 = 15,
  ALIQUOT_BFLOAT16 = 16,
} aliquot_type;

// It owns nothing. The elements are dense, in row-major order, and aligned for their type.
typedef struct aliquot_tensor {
  const char* name;
  aliquot_type type;
  size_t rank;
  const int64_t* shape;
  const void* data;
} aliquot_tensor;

// The size of its elements together; 0 if its type or shape is not valid.
size_t aliquot_tensor_bytes(const aliquot_tensor* tensor);

// Stopping

// Once it is requested, from any thread, each load and step that has it ends with
// ALIQUOT_CANCELLED.
typedef struct aliquot_stop aliquot_stop;

aliquot_stop* aliquot_stop_create(void);
void aliquot_stop_request(aliquot_stop* stop);
void aliquot_stop_destroy(aliquot_stop* stop);

// Models

typedef struct aliquot_model aliquot_model;

// The options of `aliquot run`. Zero gives the default of each.
typedef struct aliquot_model_options {
  int threads;
  int prefer_memory;
  size_t memory_limit;
  size_t total_memory_limit;
  const char* cache_dir;
  size_t weight_window;
  const uint64_t* seed;
  const aliquot_stop* stop;  // For the load.
} aliquot_model_options;

// From an ONNX file or a GraphDef. `options` may be null.
aliquot_status aliquot_model_load(const char* path, const aliquot_model_options* options,
                                  aliquot_model** model);
// From the bytes of an ONNX file, which are not kept.
aliquot_status aliquot_model_load_bytes(const void* onnx, size_t bytes,
                                        const aliquot_model_options* options,
                                        aliquot_model** model);
// Whether aliquot has all the ops of an ONNX file. It reads no weights.
aliquot_status aliquot_model_check_ops(const char* path);
// It is freed once its states are destroyed too. Its results stay valid.
void aliquot_model_destroy(aliquot_model* model);

// An input or an output, as the file declares it.
typedef struct aliquot_port {
  const char* name;
  aliquot_type type;
  int64_t rank;                   // -1 if even that may vary.
  const int64_t* shape;           // -1 for a size that may vary.
  const char* const* size_names;  // For each axis; empty for one without a name.
  int required;                   // Whether it must be fed.
} aliquot_port;

// Each gives an array that lives as long as the model, and writes its length.
const aliquot_port* aliquot_model_inputs(const aliquot_model* model, size_t* count);
const aliquot_port* aliquot_model_outputs(const aliquot_model* model, size_t* count);
// Keys and values in turn; `count` is that of the pairs.
const char* const* aliquot_model_metadata(const aliquot_model* model, size_t* count);

// Gives back the arenas that no step is using, and says how many bytes they had.
size_t aliquot_model_trim(const aliquot_model* model);

// Steps

// The outputs and the report of one step.
typedef struct aliquot_result aliquot_result;

// The feeds are only read, during the call. `stop` may be null.
aliquot_status aliquot_model_run(const aliquot_model* model, const aliquot_tensor* feeds,
                                 size_t count, const aliquot_stop* stop, aliquot_result** result);

// In the model's order. They live as long as the result.
const aliquot_tensor* aliquot_result_outputs(const aliquot_result* result, size_t* count);
// A figure of the step, by its key in `aliquot run --json`, such as "arena_bytes".
aliquot_status aliquot_result_figure(const aliquot_result* result, const char* key, double* value);
void aliquot_result_destroy(aliquot_result* result);

// States

// What a model carries from step to step, such as a decoder's cache. A failed call changes nothing.
typedef struct aliquot_state aliquot_state;

// `pairs` has `count` times an output's name and the input that it becomes. With none, they are
// found.
aliquot_status aliquot_state_create(const aliquot_model* model, const char* const* pairs,
                                    size_t count, aliquot_state** state);
// The two share their past.
aliquot_status aliquot_state_clone(const aliquot_state* state, aliquot_state** clone);
void aliquot_state_destroy(aliquot_state* state);

// As aliquot_model_run, with what the state carries left out of the feeds and the outputs.
aliquot_status aliquot_state_run(aliquot_state* state, const aliquot_tensor* feeds, size_t count,
                                 const aliquot_stop* stop, aliquot_result** result);

// The positions so far; -1 if no part tells.
int64_t aliquot_state_length(const aliquot_state* state);
// A copy of what an input holds, as the one output of a result.
aliquot_status aliquot_state_get(const aliquot_state* state, const char* input,
                                 aliquot_result** result);
// Copies the value into the input of its name.
aliquot_status aliquot_state_set(aliquot_state* state, const aliquot_tensor* value);
aliquot_status aliquot_state_truncate(aliquot_state* state, int64_t length);
// Makes sequence i of the batch what sequence `indices[i]` was.
aliquot_status aliquot_state_reorder(aliquot_state* state, const int64_t* indices, size_t count);
aliquot_status aliquot_state_reset(aliquot_state* state);

#ifdef __cplusplus
}
#endif

#endif  // ALIQUOT_BINDINGS_MODEL_H_
