#include "common/screened_service.h"

#include "common/screening_handler.h"

namespace parley {

ScreenedService::ScreenedService(int max_message_mib) {
  const auto screen = [this](const char* name, grpc::internal::MethodHandler* handler) {
    const google::protobuf::ServiceDescriptor& api = *v1::Message::descriptor()->file()->service(0);
    MarkMethodCallback(api.FindMethodByName(name)->index(), handler);
  };
  const int64_t bytes = int64_t{max_message_mib} << 20;
  screen("Generate", NewScreeningHandler(this, &ScreenedService::Generate, bytes));
  screen("GenerateStream", NewScreeningHandler(this, &ScreenedService::GenerateStream, bytes));
  screen("CreateSession", NewScreeningHandler(this, &ScreenedService::CreateSession, bytes));
  screen("AppendMessages", NewScreeningHandler(this, &ScreenedService::AppendMessages, bytes));
  screen("StopTurn", NewScreeningHandler(this, &ScreenedService::StopTurn, bytes));
  screen("GetSession", NewScreeningHandler(this, &ScreenedService::GetSession, bytes));
  screen("ForkSession", NewScreeningHandler(this, &ScreenedService::ForkSession, bytes));
  screen("DeleteSession", NewScreeningHandler(this, &ScreenedService::DeleteSession, bytes));
  screen("ListSessions", NewScreeningHandler(this, &ScreenedService::ListSessions, bytes));
  screen("Tokenize", NewScreeningHandler(this, &ScreenedService::Tokenize, bytes));
  screen("GetStatus", NewScreeningHandler(this, &ScreenedService::GetStatus, bytes));
  screen("LoadAdapter", NewScreeningHandler(this, &ScreenedService::LoadAdapter, bytes));
  screen("UnloadAdapter", NewScreeningHandler(this, &ScreenedService::UnloadAdapter, bytes));
}

}  // namespace parley
