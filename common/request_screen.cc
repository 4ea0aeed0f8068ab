#include "common/request_screen.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/gzip_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpc/byte_buffer.h>
#include <grpc/byte_buffer_reader.h>
#include <grpcpp/support/slice.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "common/request_size.h"

namespace parley {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

int64_t CountPacked(std::string_view bytes, const pb::FieldDescriptor& field) {
  const auto type = static_cast<Wire::FieldType>(field.type());
  if (Wire::WireTypeForFieldType(type) != Wire::WIRETYPE_VARINT) return std::ssize(bytes) / 4;
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0x80) == 0; });
}

// The entries are those of lists, and unknown fields. It stops at a mistake, which parsing will
// meet too. No request's type holds itself, so this goes no deeper than the API's messages.
void Measure(std::string_view bytes, const pb::Descriptor& type, RequestSize& size) {
  pb::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                 static_cast<int>(bytes.size()));
  while (size.entries <= RequestSize::kMaxEntries) {
    const uint32_t tag = input.ReadTag();
    const int start = input.CurrentPosition();
    if (tag == 0 || !Wire::SkipField(&input, tag)) return;
    std::string_view value = bytes.substr(start, input.CurrentPosition() - start);
    const Wire::WireType sent = Wire::GetTagWireType(tag);
    if (sent == Wire::WIRETYPE_LENGTH_DELIMITED) {
      while ((value[0] & 0x80) != 0) value.remove_prefix(1);
      value.remove_prefix(1);
    }
    const pb::FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field != nullptr && field->is_packable() && sent == Wire::WIRETYPE_LENGTH_DELIMITED) {
      size.numbers += CountPacked(value, *field);
    } else if (field == nullptr ||
               sent != Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field->type()))) {
      // Protobuf keeps it as an unknown field, and a group as one for each of its own.
      size.entries += 1 + (sent == Wire::WIRETYPE_START_GROUP ? std::ssize(value) / 2 : 0);
    } else {
      (field->is_packable() ? size.numbers : size.entries) += field->is_repeated();
      if (field->message_type() != nullptr) Measure(value, *field->message_type(), size);
    }
  }
}

// Takes gzip or deflate.
absl::StatusOr<std::string> Inflate(std::string_view bytes, int64_t max_bytes) {
  pb::io::ArrayInputStream compressed(bytes.data(), static_cast<int>(bytes.size()));
  pb::io::GzipInputStream stream(&compressed);
  std::string plain;
  const void* piece = nullptr;
  for (int size = 0; stream.Next(&piece, &size);) {
    if (std::ssize(plain) + size > max_bytes) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "the request is larger than the limit of %d bytes once decompressed", max_bytes);
    }
    plain.append(static_cast<const char*>(piece), size);
  }
  if (stream.ZlibErrorCode() != Z_STREAM_END) {
    return InvalidArgument("the request cannot be decompressed");
  }
  return plain;
}

bool IsCompressed(const grpc_byte_buffer& buffer) {
  return buffer.data.raw.compression != GRPC_COMPRESS_NONE;
}

grpc::Slice Flattened(grpc_byte_buffer* buffer) {
  grpc_byte_buffer_reader reader;
  grpc_byte_buffer_reader_init(&reader, buffer);
  grpc::Slice slice(grpc_byte_buffer_reader_readall(&reader), grpc::Slice::STEAL_REF);
  grpc_byte_buffer_reader_destroy(&reader);
  return slice;
}

void Replace(grpc_byte_buffer*& buffer, std::string_view bytes) {
  grpc_slice slice = grpc_slice_from_copied_buffer(bytes.data(), bytes.size());
  grpc_byte_buffer_destroy(std::exchange(buffer, grpc_raw_byte_buffer_create(&slice, 1)));
  grpc_slice_unref(slice);
}

absl::Status Check(grpc_byte_buffer*& request, const pb::Descriptor& type, int64_t max_bytes) {
  const grpc::Slice slice = Flattened(request);
  std::string_view bytes(reinterpret_cast<const char*>(slice.begin()), slice.size());
  std::string plain;
  if (IsCompressed(*request)) {
    ASSIGN_OR_RETURN(plain, Inflate(bytes, max_bytes));
    bytes = plain;
    Replace(request, bytes);
  }
  RequestSize size;
  Measure(bytes, type, size);
  return size.Check();
}

}  // namespace

absl::Status ScreenRequest(grpc_byte_buffer*& request, const pb::Descriptor& type,
                           int64_t max_bytes) {
  if (request == nullptr ||
      (!IsCompressed(*request) && grpc_byte_buffer_length(request) <= RequestSize::kSafeBytes)) {
    return absl::OkStatus();
  }
  absl::Status status = Check(request, type, max_bytes);
  if (!status.ok()) Replace(request, "");
  return status;
}

}  // namespace parley
