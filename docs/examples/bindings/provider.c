// Runs a model from x, of 4 floats, to y through ONNX Runtime, with aliquot as its provider.
//
//   provider /usr/local/lib/libaliquot-provider.so model.onnx
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi* ort;

static void Check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void UseAliquot(OrtEnv* env, OrtSessionOptions* options, const char* library) {
  Check(ort->RegisterExecutionProviderLibrary(env, "aliquot", library));
  const OrtEpDevice* const* devices = NULL;
  size_t count = 0;
  Check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), "AliquotExecutionProvider") != 0) continue;
    const char *key = "threads", *value = "1";
    Check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, &key, &value,
                                                        1));
  }
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* env = NULL;
  OrtSessionOptions* options = NULL;
  OrtSession* session = NULL;
  Check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "example", &env));
  Check(ort->CreateSessionOptions(&options));
  UseAliquot(env, options, argv[1]);
  Check(ort->CreateSession(env, argv[2], options, &session));

  float x[] = {1, 2, 3, 4};
  const int64_t shape[] = {1, 4};
  const char *input_name = "x", *output_name = "y";
  OrtMemoryInfo* host = NULL;
  OrtValue *input = NULL, *output = NULL;
  Check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
  Check(ort->CreateTensorWithDataAsOrtValue(host, x, sizeof x, shape, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  Check(ort->Run(session, NULL, &input_name, (const OrtValue* const*)&input, 1, &output_name, 1,
                 &output));
  float* y = NULL;
  size_t bytes = 0;
  Check(ort->GetTensorMutableData(output, (void**)&y));
  Check(ort->GetTensorSizeInBytes(output, &bytes));
  for (size_t i = 0; i < bytes / sizeof *y; ++i) printf("%.9g\n", y[i]);

  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseMemoryInfo(host);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
