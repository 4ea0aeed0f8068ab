# From bodies to gRPC's messages and back, with no network.
parley_library(parley_openai_bodies
  SOURCES body_size.cc completion_request.cc completion_writer.cc errors.cc fields.cc models.cc
          reply_parts.cc request_parts.cc response_id.cc response_request.cc response_writer.cc
  DEPS parley_json parley_proto nlohmann_json::nlohmann_json)

parley_library(parley_openai
  SOURCES api.cc call.cc generation.cc responses.cc
  DEPS parley_openai_bodies parley_http parley_routing)
