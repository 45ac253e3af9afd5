// Makes an arena the allocator of an ONNX Runtime session. Usage: onnxruntime MODEL.onnx
#include <aliquot/bindings/aliquot.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;

static void Check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  aliquot_arena* arena = aliquot_arena_create(ALIQUOT_NO_LIMIT);

  OrtEnv* env;
  OrtMemoryInfo* info;
  Check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  Check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &info));
  Check(ort->RegisterAllocator(env, aliquot_arena_ort_allocator(arena, info)));

  OrtSessionOptions* options;
  OrtSession* session;
  Check(ort->CreateSessionOptions(&options));
  Check(ort->AddSessionConfigEntry(options, "session.use_env_allocators", "1"));
  Check(ort->CreateSession(env, argv[1], options, &session));
  printf("%zu bytes are live\n", aliquot_arena_stats(arena).live_bytes);

  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  ort->ReleaseMemoryInfo(info);
  aliquot_arena_destroy(arena);
  return 0;
}
