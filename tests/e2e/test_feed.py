"""A worker's feed of pieces, as a gateway uses it."""

from api import Code, fails, pb
from google.protobuf.wrappers_pb2 import StringValue
from programs import TINY_CHAT


def test_a_worker_feeds_only_a_gateway_with_its_secret(programs, tmp_path):
    secret = "a-secret-of-the-gateways-0123456789"
    (tmp_path / "secret").write_text(secret)
    worker = programs.worker(TINY_CHAT, f"--gateway-secret-file={tmp_path}/secret", wait=False)
    worker.metadata = [("authorization", f"Bearer {secret}")]
    worker.wait_ready()
    # A batch's first field is the feed's id.
    open_feed = worker.channel.unary_stream(
        "/parley.feed.v1.Feed/OpenFeed", response_deserializer=StringValue.FromString
    )
    fails(Code.UNAUTHENTICATED, lambda: next(open_feed(b"")))

    feed = open_feed(b"", metadata=worker.metadata)
    request = pb.GenerateRequest(prompt="Hi", max_new_tokens=3000, ignore_eos=True)

    def tokens_on_the_call(feed_id):
        metadata = [*worker.metadata, ("parley-feed", f"{feed_id}:1")]
        call = worker.rpc["GenerateStream"](request, metadata=metadata)
        tokens = sum(len(piece.token_ids) for piece in call)
        return tokens, int(dict(call.initial_metadata()).get("parley-fed", 0))

    assert tokens_on_the_call("unknown") == (3000, 0)
    tokens, fed_pieces = tokens_on_the_call(next(feed).value)
    assert fed_pieces > 0 and tokens + fed_pieces <= 3000
    feed.cancel()
