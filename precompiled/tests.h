// The same for the tests.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "precompiled/library.h"
