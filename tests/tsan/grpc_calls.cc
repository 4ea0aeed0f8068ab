// Debian's gRPC is built without ThreadSanitizer. These functions replace some of its own, and tell
// the sanitizer of the orderings that gRPC promises, and of no others:
//
// - an operation starts before its tag completes;
// - a message is sent before it is read, which matters where both ends are in one process;
// - a server starts before it gets a call;
// - a call's reactions come before its OnDone, and that before its server is destroyed.

#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpcpp/support/client_callback.h>
#include <grpcpp/support/server_callback.h>
#include <sanitizer/tsan_interface.h>

#include <span>
#include <thread>
#include <utility>

#include "tests/tsan/real_function.h"

using parley::tsan::RealFunction;

namespace {

char server_start;
char call_end;

grpc_event Completed(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE && event.tag != nullptr) {
    __tsan_acquire(&server_start);
    __tsan_acquire(event.tag);
  }
  return event;
}

// Null for a message so short that gRPC copies it.
void* BytesOf(const grpc_byte_buffer* message) {
  const grpc_slice_buffer& slices = message->data.raw.slice_buffer;
  const bool shared = slices.count > 0 && slices.slices[0].refcount != nullptr;
  return shared ? slices.slices[0].data.refcounted.bytes : nullptr;
}

}  // namespace

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto real = RealFunction<decltype(grpc_call_start_batch)>(__func__);
  for (const grpc_op& op : std::span(ops, nops)) {
    if (op.op != GRPC_OP_SEND_MESSAGE || op.data.send_message.send_message == nullptr) continue;
    if (void* bytes = BytesOf(op.data.send_message.send_message)) __tsan_release(bytes);
  }
  return real(call, ops, nops, tag, reserved);
}

int grpc_byte_buffer_reader_init(grpc_byte_buffer_reader* reader, grpc_byte_buffer* buffer) {
  static const auto real = RealFunction<decltype(grpc_byte_buffer_reader_init)>(__func__);
  if (void* bytes = BytesOf(buffer)) __tsan_acquire(bytes);
  return real(reader, buffer);
}

// Every operation with a tag passes through this.
bool grpc_cq_begin_op(grpc_completion_queue* queue, void* tag) {
  static const auto real =
      RealFunction<decltype(grpc_cq_begin_op)>("_Z16grpc_cq_begin_opP21grpc_completion_queuePv");
  if (tag != nullptr) __tsan_release(tag);
  return real(queue, tag);
}

// The callback API's threads get their work from this too.
grpc_event grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                      void* reserved) {
  static const auto real = RealFunction<decltype(grpc_completion_queue_next)>(__func__);
  return Completed(real(queue, deadline, reserved));
}

void grpc_server_start(grpc_server* server) {
  static const auto real = RealFunction<decltype(grpc_server_start)>(__func__);
  __tsan_release(&server_start);
  real(server);
}

// This follows OnDone, and comes before the server counts the call as ended.
void grpc_call_unref(grpc_call* call) {
  static const auto real = RealFunction<decltype(grpc_call_unref)>(__func__);
  __tsan_release(&call_end);
  real(call);
}

void grpc_server_destroy(grpc_server* server) {
  static const auto real = RealFunction<decltype(grpc_server_destroy)>(__func__);
  real(server);
  __tsan_acquire(&call_end);
}

// gRPC gives these three to a pool, through a queue that the sanitizer cannot see. A new thread
// does as well. The counters may have been brought to zero inside the library.
namespace grpc::internal {

void ServerCallbackCall::ScheduleOnDone(bool inline_ondone) {
  __tsan_acquire(&callbacks_outstanding_);
  if (inline_ondone) return CallOnDone();
  std::thread([this] { CallOnDone(); }).detach();
}

void ServerCallbackCall::CallOnCancel(ServerReactor* reactor) {
  __tsan_acquire(&on_cancel_conditions_remaining_);
  if (reactor->InternalInlineable()) return reactor->OnCancel();
  Ref();
  std::thread([this, reactor] {
    reactor->OnCancel();
    MaybeDone();
  }).detach();
}

void ClientReactor::InternalScheduleOnDone(Status status) {
  std::thread([this, status = std::move(status)] { OnDone(status); }).detach();
}

}  // namespace grpc::internal
