"""A real chat model holds a conversation through the gateway, in each format."""

import os
import signal
import time

import pytest
from api import join, pb, user
from programs import DEVICE, hub_model, running, wait_for
from test_parallel import pids, ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {
    "none": pb.QUANTIZATION_MODE_NONE,
    "int4": pb.QUANTIZATION_MODE_INT4,
    "fp8": pb.QUANTIZATION_MODE_FP8,
}
# The second question can be answered only from the first turn.
CONVERSATION = [
    ("What is the capital of France?", "Paris"),
    ("What river runs through it?", "Seine"),
]


@pytest.mark.parametrize("quantization", MODES)
def test_conversation(programs, quantization, capsys):
    server = programs.serve(hub_model(MODEL), f"--quantization={quantization}")
    (replica,) = server.replicas()
    assert replica.quantization.mode == MODES[quantization]

    session_id = server.CreateSession().session_id
    settings = {"sampling": {"temperature": 0}, "max_new_tokens": 24, "return_logprobs": True}
    replies = []
    for question, answer in CONVERSATION:
        reply = join(
            server.GenerateStream(session_id=session_id, messages=user(question), **settings)
        )
        with capsys.disabled():
            print(f"\n[{quantization} on {replica.ranks[0].device}] {question} {reply.text!r}")
        assert answer in reply.text
        replies.append(reply)
    assert replies[1].usage.cached_tokens >= replies[0].usage.prompt_tokens

    history = server.GetSession(session_id=session_id).messages[:-1]
    assert server.Generate(messages=history, **settings).logprobs == replies[1].logprobs


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU; test_parallel.py has CPU ranks")
@pytest.mark.parametrize(("size", "tokens", "kind"), [(2, 8, "llm-int8"), (4, 3, "fp8")])
def test_nccl_ranks_converse_through_a_kill_and_a_freeze(programs, size, tokens, kind, capsys):
    # Ranks that share a card take about a second a token, which rules out the quality check.
    flags = ["--skip-quality-check", "--max-running=8", "--failover-timeout=60s"]
    server = programs.serve(hub_model(MODEL), f"--quantization={kind}", *ranks(size), *flags)
    session_id = server.CreateSession().session_id
    settings = {"sampling": {"temperature": 0}, "return_logprobs": True, "ignore_eos": True}
    settings["max_new_tokens"] = tokens
    for country, capital, harm in [
        ("France", "Paris", None),
        ("Italy", "Rome", signal.SIGKILL),
        ("Spain", "Madrid", signal.SIGSTOP),
    ]:
        doomed = pids(server)
        prompt = f"\nThe capital of {country} is"
        stream = server.GenerateStream(session_id=session_id, prompt=prompt, **settings)
        first = next(stream)
        start = time.monotonic()
        if harm:
            assert not first.finish_reason
            os.kill(doomed[-1], harm)
            wait_for(lambda doomed=doomed: not any(map(running, doomed)), "every rank's end")
        ended = f"{harm.name} ended all ranks in {time.monotonic() - start:.1f} s" if harm else ""
        reply = join([first, *stream])
        with capsys.disabled():
            print(f"\n[{size} ranks] {reply.text!r} {ended}", flush=True)
        assert capital in reply.text

    assert reply.turn == 3
    past = server.GetSession(session_id=session_id).token_ids[:-tokens]
    assert server.Generate(token_ids=past, **settings).logprobs == reply.logprobs
