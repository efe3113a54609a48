"""The front end's side of disaggregation, with stand-ins for the cores."""

from types import SimpleNamespace
from unittest.mock import Mock

from testbed.policy.admission.queue_limit import QueueLimit
from testbed.serving.server.engine.fleet_client import FleetClient
from testbed.serving.server.engine.messages import Cancel, EngineCoreOutputs, EngineCoreRequest


def test_a_request_that_finds_its_decode_replica_full_is_rejected_and_its_prefill_is_released():
    prefill = Mock(side=SimpleNamespace(role="prefill"), load=SimpleNamespace(waiting=0))
    decode = Mock(side=SimpleNamespace(role="decode"), load=SimpleNamespace(waiting=2))
    fleet = Mock(sides=[prefill.side, decode.side], replicas={}, route=Mock(side_effect=[prefill, decode]))
    handler = Mock()
    request = EngineCoreRequest(7, 0, [1, 2, 3], {"max_tokens": 5}, None, 0, "", "", None, False)

    assert FleetClient(fleet, handler).place(request, QueueLimit(2))
    fleet.on_message(prefill, EngineCoreOutputs([Mock(order=7)], 0, 0, 0, 0, 0, 0))

    handler.reject.assert_called_once_with(7)
    prefill.link.send.assert_called_once_with(Cancel(7, None))
    assert fleet.send.call_count == 1
