#include <cstring>
#include <string>

#include <gtest/gtest.h>

#include "aliquot/bindings/aliquot.h"

namespace {

bool ErrorHas(const char* part) { return std::strstr(aliquot_last_error(), part) != nullptr; }

TEST(CApi, ArenaRefusesMisuseAndCarriesOn) {
  aliquot_arena* arena = aliquot_arena_create(1 << 20);
  auto* block = static_cast<char*>(aliquot_arena_allocate(arena, 10, 0));
  block[9] = 'x';
  EXPECT_EQ(aliquot_arena_allocate(arena, 10, 48), nullptr);
  EXPECT_TRUE(ErrorHas("power of two"));
  EXPECT_EQ(aliquot_arena_reallocate(arena, block, 2 << 20), nullptr);
  EXPECT_TRUE(ErrorHas("out of memory"));
  EXPECT_EQ(aliquot_arena_free(arena, block + 1), ALIQUOT_INVALID_ARGUMENT);

  block = static_cast<char*>(aliquot_arena_reallocate(arena, block, 100'000));
  EXPECT_EQ(block[9], 'x');
  EXPECT_EQ(aliquot_arena_stats(arena).live_bytes, 100'000);
  EXPECT_EQ(aliquot_arena_free(arena, block), ALIQUOT_OK);
  EXPECT_EQ(aliquot_arena_free(arena, block), ALIQUOT_INVALID_ARGUMENT);
  EXPECT_GE(aliquot_arena_trim(arena), 100'000);
  aliquot_arena_destroy(arena);
}

TEST(CApi, AScopeMayOutliveItsArena) {
  aliquot_arena* arena = aliquot_arena_create(ALIQUOT_NO_LIMIT);
  const size_t sizes[] = {3, 5, SIZE_MAX};
  EXPECT_EQ(aliquot_scope_create(arena, sizes, 3, ALIQUOT_PADDED), nullptr);
  EXPECT_EQ(aliquot_scope_create(arena, sizes, 0, ALIQUOT_PADDED), nullptr);
  aliquot_scope* scope = aliquot_scope_create(arena, sizes, 2, ALIQUOT_PADDED);
  aliquot_arena_destroy(arena);

  std::memset(aliquot_scope_field(scope, 0), 'a', 3);
  std::memset(aliquot_scope_field(scope, 1), 'b', 5);
  EXPECT_EQ(aliquot_scope_field(scope, 2), nullptr);
  size_t bytes = 0;
  const auto* joined = static_cast<char*>(aliquot_scope_joined(scope, &bytes));
  EXPECT_EQ(std::string(joined, bytes), "aaa" + std::string(61, 0) + "bbbbb" + std::string(59, 0));
  aliquot_scope_destroy(scope);
}

TEST(CApi, PlansAreMadeAndValidated) {
  const aliquot_buffer buffers[] = {{0, 2, 64}, {1, 3, 32}, {2, 4, 64}};
  int64_t offsets[3] = {};
  int64_t height = 0;
  EXPECT_EQ(aliquot_validate_plan(buffers, 3, offsets, &height), ALIQUOT_INVALID_ARGUMENT);
  EXPECT_TRUE(ErrorHas("overlap"));
  EXPECT_EQ(aliquot_plan(buffers, 3, 0, nullptr, &height), ALIQUOT_INVALID_ARGUMENT);
  ASSERT_EQ(aliquot_plan(buffers, 3, 0, offsets, &height), ALIQUOT_OK);
  EXPECT_EQ(height, 96);
  EXPECT_EQ(aliquot_validate_plan(buffers, 3, offsets, &height), ALIQUOT_OK);
}

TEST(CApi, AGrowingScopeAndItsCloneGoTheirOwnWays) {
  const auto append = [](aliquot_growing_scope* scope, std::string_view text) {
    text.copy(static_cast<char*>(aliquot_growing_scope_extend(scope, text.size())), text.size());
  };
  const auto text_of = [](const aliquot_growing_scope* scope) {
    size_t bytes = 0;
    const void* first = aliquot_growing_scope_joined(scope, &bytes);
    return std::string_view(static_cast<const char*>(first), bytes);
  };
  aliquot_growing_scope* scope = aliquot_growing_scope_create();
  append(scope, "pre");
  aliquot_growing_scope* clone = aliquot_growing_scope_clone(scope);
  append(scope, "fix");
  EXPECT_EQ(aliquot_growing_scope_joined(scope, nullptr),
            aliquot_growing_scope_joined(clone, nullptr));
  append(clone, "face");
  EXPECT_EQ(aliquot_growing_scope_keep(scope, 1, 7), ALIQUOT_INVALID_ARGUMENT);
  EXPECT_EQ(aliquot_growing_scope_extend(scope, SIZE_MAX), nullptr);
  EXPECT_EQ(aliquot_growing_scope_keep(scope, 1, 4), ALIQUOT_OK);
  EXPECT_EQ(text_of(scope), "ref");
  aliquot_growing_scope_destroy(scope);
  EXPECT_EQ(text_of(clone), "preface");
  aliquot_growing_scope_destroy(clone);
}

}  // namespace
