// The C interface: arenas, scopes and the planner. Link `aliquot-c`. Models are in model.h.
//
// A function that can fail returns a status or null, and aliquot_last_error() then says why. Every
// function may be called from any thread, but a handle must not be used once it is being destroyed.
#ifndef ALIQUOT_BINDINGS_ALIQUOT_H_
#define ALIQUOT_BINDINGS_ALIQUOT_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum aliquot_status {
  ALIQUOT_OK = 0,
  ALIQUOT_INVALID_ARGUMENT = 1,
  ALIQUOT_OUT_OF_MEMORY = 2,
  ALIQUOT_UNSUPPORTED = 3,
  ALIQUOT_CANCELLED = 4,
} aliquot_status;

// Why this thread's last failed call failed. Valid until its next failure.
const char* aliquot_last_error(void);

// Arenas

typedef struct aliquot_arena aliquot_arena;

typedef struct aliquot_stats {
  size_t live_bytes;  // Asked for and not yet freed.
  size_t held_bytes;  // Taken from the system.
  size_t peak_live_bytes;
  size_t peak_held_bytes;
  uint64_t allocations;
  uint64_t releases;
  uint64_t failures;
} aliquot_stats;

#define ALIQUOT_NO_LIMIT SIZE_MAX

// An arena that never holds more than `limit` bytes, or null.
aliquot_arena* aliquot_arena_create(size_t limit);

// Frees the arena and its blocks, once the scopes made from it are destroyed too. Ignores null.
void aliquot_arena_destroy(aliquot_arena* arena);

// An uninitialised block, or null. `alignment` is a power of two, or 0; 64 is the least given.
void* aliquot_arena_allocate(aliquot_arena* arena, size_t bytes, size_t alignment);

// As realloc: on failure it returns null and leaves the block alone.
void* aliquot_arena_reallocate(aliquot_arena* arena, void* block, size_t bytes);

// Ignores null, and refuses a pointer that is not a live block of this arena.
aliquot_status aliquot_arena_free(aliquot_arena* arena, void* block);

// Gives idle pages back to the system, and says how many bytes they had.
size_t aliquot_arena_trim(aliquot_arena* arena);

aliquot_stats aliquot_arena_stats(const aliquot_arena* arena);

// The arena as an allocator to give ONNX Runtime's RegisterAllocator, or null. It belongs to the
// arena. It and `info`, from CreateCpuMemoryInfo with OrtDeviceAllocator, must outlive the sessions
// that use it.
struct OrtMemoryInfo;
struct OrtAllocator* aliquot_arena_ort_allocator(aliquot_arena* arena,
                                                 const struct OrtMemoryInfo* info);

// Scopes

typedef struct aliquot_scope aliquot_scope;

typedef enum aliquot_layout {
  ALIQUOT_UNPADDED = 0,  // Each field starts where the one before it ends.
  ALIQUOT_PADDED = 1,    // Each starts at a multiple of 64 bytes, and the padding is zero.
} aliquot_layout;

// One backing with `count` uninitialised fields of these sizes, or null. With a null `arena` it
// comes from the default allocator.
aliquot_scope* aliquot_scope_create(aliquot_arena* arena, const size_t* field_bytes, size_t count,
                                    aliquot_layout layout);

// Frees the backing. Ignores null.
void aliquot_scope_destroy(aliquot_scope* scope);

// The first byte of a field, or null if there is no such field.
void* aliquot_scope_field(aliquot_scope* scope, size_t index);

// All the fields as one range, with no copy. Its size goes to `bytes` unless that is null.
void* aliquot_scope_joined(aliquot_scope* scope, size_t* bytes);

// Scopes that grow

// Bytes to which more are added in place. It reserves addresses, and takes memory only as they are
// written. One thread at a time may use a handle, and others its clones.
typedef struct aliquot_growing_scope aliquot_growing_scope;

// An empty scope, or null.
aliquot_growing_scope* aliquot_growing_scope_create(void);

// Another handle on the same bytes, or null. Whatever is later done to either leaves the other as
// it is, so a clone also serves as a view that stays valid. Of two that go on from one point, the
// second copies the bytes then.
aliquot_growing_scope* aliquot_growing_scope_clone(const aliquot_growing_scope* scope);

// Ignores null.
void aliquot_growing_scope_destroy(aliquot_growing_scope* scope);

// Adds uninitialised bytes and returns the first, or returns null and keeps what it has. Pointers
// from earlier calls on this handle become invalid, since it moves if it cannot grow in place.
void* aliquot_growing_scope_extend(aliquot_growing_scope* scope, size_t bytes);

// Keeps the bytes [begin, end), and gives back the pages of the others once no clone has them.
aliquot_status aliquot_growing_scope_keep(aliquot_growing_scope* scope, size_t begin, size_t end);

// All the bytes as one range, with no copy. Its size goes to `bytes` unless that is null.
const void* aliquot_growing_scope_joined(const aliquot_growing_scope* scope, size_t* bytes);

// Plans

// `size` bytes that are live during [lower, upper). An alignment of 0 means 1.
typedef struct aliquot_buffer {
  int64_t lower;
  int64_t upper;
  int64_t size;
  int64_t alignment;
} aliquot_buffer;

// Writes an offset for each buffer, such that buffers that are live together share no byte, and the
// bytes that the plan needs. It searches for up to `time_limit` seconds for a lower plan; with 0 it
// gives the first, greedy one.
aliquot_status aliquot_plan(const aliquot_buffer* buffers, size_t count, double time_limit,
                            int64_t* offsets, int64_t* height);

// Checks a plan from any source, and writes the bytes that it needs.
aliquot_status aliquot_validate_plan(const aliquot_buffer* buffers, size_t count,
                                     const int64_t* offsets, int64_t* height);

#ifdef __cplusplus
}
#endif

#endif  // ALIQUOT_BINDINGS_ALIQUOT_H_
