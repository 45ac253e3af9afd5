// Runs a model on zeros, with each free size as 1, and prints its outputs' sizes.
#include "aliquot/bindings/model.h"

#include <stdio.h>
#include <stdlib.h>

enum { kMaxInputs = 8, kMaxRank = 8 };

static void Check(aliquot_status status) {
  if (status == ALIQUOT_OK) return;
  fprintf(stderr, "%s\n", aliquot_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const aliquot_model_options options = {.threads = 2};
  aliquot_model* model = NULL;
  Check(aliquot_model_load(argv[1], &options, &model));

  size_t count = 0;
  const aliquot_port* inputs = aliquot_model_inputs(model, &count);
  aliquot_tensor feeds[kMaxInputs] = {0};
  int64_t shapes[kMaxInputs][kMaxRank];
  if (count > kMaxInputs) return 2;
  for (size_t i = 0; i < count; ++i) {
    if (inputs[i].rank < 0 || inputs[i].rank > kMaxRank) exit(2);
    for (int64_t axis = 0; axis < inputs[i].rank; ++axis)
      shapes[i][axis] = llabs(inputs[i].shape[axis]);
    feeds[i] = (aliquot_tensor){inputs[i].name, inputs[i].type, inputs[i].rank, shapes[i], NULL};
    feeds[i].data = calloc(aliquot_tensor_bytes(&feeds[i]), 1);
  }

  aliquot_result* result = NULL;
  Check(aliquot_model_run(model, feeds, count, NULL, &result));
  for (size_t i = 0; i < count; ++i) free((void*)feeds[i].data);
  const aliquot_tensor* outputs = aliquot_result_outputs(result, &count);
  for (size_t i = 0; i < count; ++i)
    printf("%s: %zu bytes\n", outputs[i].name, aliquot_tensor_bytes(&outputs[i]));
  double arena = 0;
  Check(aliquot_result_figure(result, "arena_bytes", &arena));
  printf("arena: %.0f bytes\n", arena);

  aliquot_result_destroy(result);
  aliquot_model_destroy(model);
  return 0;
}
