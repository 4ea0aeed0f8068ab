parley_library(parley_routing
  SOURCES discovery.cc placement.cc
  DEPS parley_rpc PkgConfig::XXHASH)

parley_library(parley_upstream
  SOURCES feed_reader.cc upstream.cc
  DEPS parley_feed_proto parley_proto parley_rpc)

add_subdirectory(openai)

parley_program(parley-gateway
  SOURCES adapter_change.cc fleet.cc http_front.cc main.cc relay.cc replica_link.cc service.cc
          stream_relay.cc
  DEPS parley_openai parley_routing parley_serving parley_upstream)
