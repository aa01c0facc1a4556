"""Takes the place of support/api.py in the kit, since a host has grpcio but not its compiler.

Generated stubs would refuse an older grpcio than the one that made them, so this one is made from the schema.
"""

from types import SimpleNamespace
from typing import Any

from lockstep.v1 import inference_pb2

pb = inference_pb2


class InferenceServiceStub:
    def __init__(self, channel: Any) -> None:
        service = pb.DESCRIPTOR.services_by_name["InferenceService"]
        for method in service.methods:
            bind = channel.unary_stream if method.server_streaming else channel.unary_unary
            call = bind(
                f"/{service.full_name}/{method.name}",
                request_serializer=getattr(pb, method.input_type.name).SerializeToString,
                response_deserializer=getattr(pb, method.output_type.name).FromString,
            )
            setattr(self, method.name, call)


rpc = SimpleNamespace(InferenceServiceStub=InferenceServiceStub)
