// An InputFile as protobuf reads it.
#pragma once

#include <algorithm>

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "runtime/formats/file.h"

namespace aliquot::internal {

// The file must outlive it.
class FileStream final : private google::protobuf::io::CopyingInputStream {
 public:
  explicit FileStream(const InputFile& file) : file_(file), stream_(this, 64 << 10) {}

  google::protobuf::io::ZeroCopyInputStream* get() { return &stream_; }
  // A failure to read looks like the end of the file to a parser, so ask this afterwards.
  const absl::Status& status() const { return status_; }

 private:
  int Read(void* buffer, int size) override {
    const uint64_t from = position_;
    const int bytes = Skip(size);
    status_.Update(file_.Read(from, std::span(static_cast<std::byte*>(buffer), bytes)));
    return status_.ok() ? bytes : -1;
  }

  int Skip(int count) override {
    const uint64_t bytes = std::min<uint64_t>(count, file_.size() - position_);
    position_ += bytes;
    return static_cast<int>(bytes);
  }

  const InputFile& file_;
  uint64_t position_ = 0;
  absl::Status status_;
  google::protobuf::io::CopyingInputStreamAdaptor stream_;
};

}  // namespace aliquot::internal
