// An arena, a scope and a plan, from C.
#include <aliquot/bindings/aliquot.h>
#include <stdio.h>
#include <string.h>

static int Fail(void) {
  fprintf(stderr, "%s\n", aliquot_last_error());
  return 1;
}

int main(void) {
  aliquot_arena* arena = aliquot_arena_create(16 << 20);
  void* block = aliquot_arena_allocate(arena, 4000, 0);
  if (block == NULL) return Fail();
  printf("%zu bytes are live\n", aliquot_arena_stats(arena).live_bytes);
  aliquot_arena_free(arena, block);

  // Writing the fields writes their concatenation.
  const size_t sizes[] = {3, 5};
  aliquot_scope* scope = aliquot_scope_create(arena, sizes, 2, ALIQUOT_UNPADDED);
  if (scope == NULL) return Fail();
  memcpy(aliquot_scope_field(scope, 0), "ali", 3);
  memcpy(aliquot_scope_field(scope, 1), "quot", 5);
  const int differs = strcmp(aliquot_scope_joined(scope, NULL), "aliquot");
  aliquot_scope_destroy(scope);
  aliquot_arena_destroy(arena);

  // The third buffer can have the bytes of the first.
  const aliquot_buffer buffers[] = {{0, 2, 64, 1}, {1, 3, 32, 1}, {2, 4, 64, 1}};
  int64_t offsets[3];
  int64_t height = 0;
  if (aliquot_plan(buffers, 3, 0, offsets, &height) != ALIQUOT_OK) return Fail();
  printf("the plan needs %d bytes\n", (int)height);
  return differs || height != 96;
}
