"""GetModel, the fingerprint, health, reflection and the calls that need no worker."""

import shutil

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from support.api import pb
from support.examples import endless_request
from support.files import drop_a_merge, edit_json, read_tensors, write_tensors
from support.tiny_model import TinyModel
from support.tiny_tokenizer import BOS_ID, EOS_ID, PIECES, VOCABULARY, prompt_ids

SERVICE = "lockstep.v1.InferenceService"
SERVING = health_pb2.HealthCheckResponse.SERVING


def test_get_model_describes_the_server(plain, tiny):
    model = plain.get_model()
    assert model.model == str(tiny())
    assert (model.vocabulary_size, model.tensor_parallel, model.draft) == (VOCABULARY, 1, "none")
    assert model.HasField("bos_token_id")
    assert (model.bos_token_id, model.eos_token_ids) == (BOS_ID, [EOS_ID])
    assert model.device.lower().startswith("cpu")
    assert model.limits == pb.Limits(
        context_tokens=TinyModel().context,
        top_logprobs=VOCABULARY,
        selected_ids=1024,
        choices=128,
        score_items=16384,
        request_bytes=64 << 20,
    )


def test_settings_show_in_get_model_and_leave_the_fingerprint_alone(plain, start_server, tiny, tmp_path):
    copy = shutil.copytree(tiny(), tmp_path / "elsewhere")
    flags = {"draft": "ngram", "threads": 2, "cpu_kernels": "portable", "max_batch_tokens": 7}
    model = start_server(copy, model_name="mine", max_context=100, **flags).get_model(model="mine")
    assert (model.model, model.draft, model.limits.context_tokens) == ("mine", "ngram", 100)
    assert model.fingerprint == plain.get_model().fingerprint


def flip_one_weight_bit(folder):
    tensors = read_tensors(folder)
    tensors["model.layers.1.mlp.up_proj.weight"].view(np.uint16)[77, 33] ^= 1
    write_tensors(folder, tensors)


CHANGES = {
    "weights": flip_one_weight_bit,
    "configuration": lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-6),
    "tokenizer": drop_a_merge,
    "chat template": lambda folder: edit_json(
        folder / "tokenizer_config.json", chat_template="{{ messages }}"
    ),
    "end of sequence": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[EOS_ID, 9]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_fingerprint_covers(plain, start_server, tmp_path, change):
    CHANGES[change](TinyModel().write(tmp_path))
    assert start_server(tmp_path).get_model().fingerprint != plain.get_model().fingerprint


def test_seed_and_fingerprint_come_first_and_replay_the_stream(plain):
    first, second = (plain.run(endless_request(prompt_ids(5), 20, seed=None)) for _ in range(2))
    assert first.seed != second.seed
    assert first.fingerprint == plain.get_model().fingerprint
    assert plain.run(endless_request(prompt_ids(5), 20, seed=first.seed)) == first
    assert plain.run(endless_request(prompt_ids(5), 1, seed=2**64 - 1)).seed == 2**64 - 1


def test_tokenize_takes_what_generate_refuses(plain):
    assert plain.tokenize("") == []
    assert len(plain.tokenize("x" * 5000)) == 5000


def test_tokenize_and_detokenize_round_trip(plain):
    text = "the naïve\0cat 🦆<|im_end|>"
    reply = plain.stub.Tokenize(pb.TokenizeRequest(prompt={"text": text}, pieces=True))
    assert list(reply.pieces) == [PIECES[id_] for id_ in reply.token_ids]
    assert reply.token_ids[-1] == EOS_ID
    assert plain.detokenize(reply.token_ids) == text
    assert plain.detokenize(reply.token_ids, skip_special_tokens=True) == text.removesuffix("<|im_end|>")
    assert EOS_ID not in plain.tokenize({"text": text, "parse_special_tokens": False})


@pytest.mark.parametrize(
    "prompt", ["the cat sat", {"chat": {"messages": [{"role": "user", "content": "hi"}]}}]
)
def test_prompt_gives_the_bits_of_its_ids(plain, prompt):
    by_ids = endless_request(plain.tokenize(prompt), 8, logprobs={"prompt_from": 0})
    assert plain.run(endless_request(prompt, 8, logprobs={"prompt_from": 0})) == plain.run(by_ids)


@pytest.mark.parametrize("service", ["", SERVICE, "lockstep.v1.AdminService"])
def test_health(plain, service):
    health = health_pb2_grpc.HealthStub(plain.channel)
    request = health_pb2.HealthCheckRequest(service=service)
    assert health.Check(request, timeout=60).status == SERVING
    watch = health.Watch(request, timeout=60)
    assert next(watch).status == SERVING
    watch.cancel()


def test_health_of_an_unknown_service(plain):
    health = health_pb2_grpc.HealthStub(plain.channel)
    request = health_pb2.HealthCheckRequest(service="other")
    with pytest.raises(grpc.RpcError) as failure:
        health.Check(request, timeout=60)
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    assert next(health.Watch(request, timeout=60)).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_answers_each_question_of_a_stream(plain, version):
    # The two versions have the same messages.
    ask = plain.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    questions = [
        {"list_services": ""},
        {"file_containing_symbol": "lockstep.v1.Nothing"},
        {"file_by_filename": "nothing.proto"},
        {"file_by_filename": "lockstep/v1/inference.proto"},
        *({"file_containing_symbol": name} for name in (SERVICE, f"{SERVICE}.Score", "lockstep.v1.Token")),
    ]
    requests = [reflection_pb2.ServerReflectionRequest(**question) for question in questions]
    answers = list(ask(iter(requests), timeout=60))
    assert [answer.original_request for answer in answers] == requests
    names = {service.name for service in answers[0].list_services_response.service}
    assert {SERVICE, "grpc.health.v1.Health", f"grpc.reflection.{version}.ServerReflection"} <= names
    assert [answer.error_response.error_code for answer in answers[1:3]] == [5, 5]
    for answer in answers[3:]:
        encoded = answer.file_descriptor_response.file_descriptor_proto[0]
        assert descriptor_pb2.FileDescriptorProto.FromString(encoded).name == "lockstep/v1/inference.proto"


def test_client_with_no_schema_can_generate_through_reflection(plain):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(plain.channel))
    method = pool.FindServiceByName(SERVICE).methods_by_name["Generate"]
    request_type, response_type = map(
        message_factory.GetMessageClass, (method.input_type, method.output_type)
    )
    call = plain.channel.unary_stream(
        f"/{SERVICE}/Generate", request_type.SerializeToString, response_type.FromString
    )
    stream = call(request_type(prompt={"text": "the"}, stopping={"max_tokens": 9}, seed=0), timeout=60)
    assert "".join(message.text for message in stream) == plain.generate("the", 9, seed=0).only.text


def test_compressed_and_oversized_small_calls_are_refused(plain):
    with pytest.raises(grpc.RpcError, match="gzip") as failure:
        plain.stub.Tokenize(
            pb.TokenizeRequest(prompt={"text": "a" * 10000}), compression=grpc.Compression.Gzip
        )
    assert failure.value.code() == grpc.StatusCode.UNIMPLEMENTED
    with pytest.raises(grpc.RpcError, match="the limit is 16384"):
        health_pb2_grpc.HealthStub(plain.channel).Check(health_pb2.HealthCheckRequest(service="a" * 20000))
